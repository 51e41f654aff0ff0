"""One network in diffusers' format: `config.json` and its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .errors import ModelError
from .repository import Repository
from .weights import fingerprint, weights_fingerprint

CONFIG = "config.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
PICKLED_WEIGHTS = "diffusion_pytorch_model.bin"  # diffusers reads it with weights_only


@dataclass(frozen=True)
class Component:
    repository: Repository
    prefix: str  # "vae/", or "" at the top
    kind: str  # the name of its class
    config: dict[str, Any]

    @classmethod
    def find(cls, repository: Repository, *prefixes: str) -> Self | None:
        """The component under the first of `prefixes` that has one."""
        for prefix in prefixes:
            if repository.has(prefix + CONFIG):
                config = repository.json(prefix + CONFIG)
                return cls(repository, prefix, str(config.get("_class_name")), settings(config))
        return None

    def __str__(self) -> str:
        return f"{self.repository}/{self.prefix}".rstrip("/")

    def weights(self) -> Path:
        for name in WEIGHTS, PICKLED_WEIGHTS:
            if self.repository.has(self.prefix + name):
                return self.repository.path(self.prefix + name)
        raise ModelError(f"{self} is incomplete: it has no {WEIGHTS}. Copy or download it again.")

    def fingerprint(self) -> str:
        return fingerprint(self.config, weights_fingerprint(self.weights()))

    def load(self, kind: str | None = None) -> Any:
        """In float32, frozen. `kind` names a class of diffusers, by default the config's."""
        import diffusers

        weights = self.weights()
        try:
            module, report = getattr(diffusers, kind or self.kind).from_pretrained(
                weights.parent, use_safetensors=weights.name == WEIGHTS, output_loading_info=True, disable_mmap=True
            )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"{self} is damaged ({str(error).strip()}). Copy or download it again.") from error
        if unfit := [*report["missing_keys"], *report["unexpected_keys"]]:  # diffusers would only warn
            raise ModelError(f"The weights of {self} do not fit its {CONFIG} ({min(unfit)}). Copy it again.")
        return module.eval().requires_grad_(False)


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """Without diffusers' own notes, such as its version and the path that it loaded from."""
    return {key: value for key, value in config.items() if not key.startswith("_")}
