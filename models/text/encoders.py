"""A pipeline's text encoders and tokenizers. They stay on disk until a prompt is to be encoded."""

import json
import shutil
import tempfile
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from ..errors import ModelError
from ..files.component import CONFIG, Component, settings
from ..files.repository import FolderRepository, LocalRepository, Repository
from ..files.weights import file_digest, fingerprint
from ..quiet import quiet
from .design import OF_TEXT, PipelineDesign, explained
from .embeddings import PROBES, EmbeddingLayout, Encoded
from .stand_ins import OneStep, Reached, WatchedTokenizer

ENCODER, TOKENIZER = "text_encoder", "tokenizer"
_tokenizing = threading.Lock()  # a call changes a tokenizer's settings, and a server samples on several threads


class TextEncoders:
    def __init__(self, design: PipelineDesign, repository: Repository, prefix: str = "") -> None:
        """Each of the pipeline's components has its folder under `prefix`."""
        self.design, self.repository, self.prefix = design, repository, prefix
        self.device, self.dtype = torch.device("cpu"), torch.float32

    def place(self, device: torch.device, dtype: torch.dtype | None) -> None:
        if (device, dtype or torch.float32) != (self.device, self.dtype):
            self.device, self.dtype = device, dtype or torch.float32
            self.unload()

    def unload(self) -> None:
        vars(self).pop("_encoders", None)

    def fingerprint(self) -> str:
        """A hash of all that determines the embeddings."""
        design, files = self.design, self._files(ENCODER, TOKENIZER)
        plain = {name: value for name, value in design.index.items() if not isinstance(value, list)}
        options = {name: value for name, value in design.options.items() if name in OF_TEXT}
        contents = {name: _settings(path) if path.name == CONFIG else file_digest(path) for name, path in files.items()}
        return fingerprint(design.kind, plain, options, contents)

    def save(self, folder: Path) -> None:
        """Copies every component but the network, the autoencoder and the scheduler. A safety checker is among them."""
        for name, path in self._files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if path.name == CONFIG:  # transformers would load half-precision weights as such, beside a float32 network
                (folder / name).write_text(json.dumps(_settings(path) | {"dtype": "float32"}, indent=1), "utf-8")
            else:
                shutil.copyfile(path, folder / name)

    def disk(self) -> int:
        """What `save` takes."""
        return sum(path.stat().st_size for path in self._files().values())

    def keep(self) -> None:
        """Takes a copy of its files, which are about to be removed."""
        self._copy = tempfile.TemporaryDirectory(prefix="xyzflow-")
        self.save(Path(self._copy.name))
        self.repository, self.prefix = FolderRepository(self.repository.name, Path(self._copy.name)), ""

    @cached_property
    def layout(self) -> EmbeddingLayout:
        guided, plain = self._encoded(PROBES[:1], guidance=2.0), self._encoded(PROBES)
        return EmbeddingLayout.of(guided, plain, {name: it.limit for name, it in self._tokenizers.items() if it.limit})

    def encode(self, prompts: Sequence[str], layout: EmbeddingLayout) -> Tensor:
        return layout.rows(self._encoded(list(prompts)))

    def cut_short(self, prompts: Sequence[str], layout: EmbeddingLayout) -> dict[int, list[str]]:
        """For each length that a tokenizer cuts at, the prompts that are longer."""
        over: dict[int, set[int]] = {}
        for name, limit in layout.limits.items():
            with _tokenizing, quiet():
                lengths = map(len, self._tokenizers[name](list(prompts)).input_ids)
            over.setdefault(limit, set()).update(row for row, length in enumerate(lengths) if length > limit)
        return {limit: [prompts[row] for row in sorted(rows)] for limit, rows in over.items() if rows}

    @torch.no_grad()
    def _encoded(self, prompts: list[str], guidance: float = 1.0) -> Encoded:
        """The pipeline's own call, with its own defaults, up to where it sets up its scheduler."""
        design, encoded = self.design, Encoded()

        def end() -> None:
            raise Reached

        def encode_prompt(*arguments: Any, **options: Any) -> Any:
            encoded.append(own(*arguments, **options))
            return encoded[-1]

        parts = self._encoders | self._tokenizers
        with _tokenizing, explained(design.kind), quiet(), torch.autocast(self.device.type, enabled=False):
            pipe = design.build(scheduler=OneStep(design.configs["scheduler"], torch.ones(1), end), **parts)
            own, pipe.encode_prompt = pipe.encode_prompt, encode_prompt
            design.call(pipe, prompts, guidance_scale=guidance, generator=torch.Generator())
        return encoded

    @cached_property
    def _encoders(self) -> dict[str, Any]:
        encoders = {}
        for name in self.design.components(ENCODER):
            part = self._component(name)
            options = {"variant": part.chosen_variant(), "dtype": self.dtype, "output_loading_info": True}
            module, report = self._loaded(name, **options)
            if report["missing_keys"]:  # transformers would only warn
                raise ModelError(
                    f"The weights of {part} lack {min(report['missing_keys'])}. Copy or download it again."
                )
            encoders[name] = module.to(self.device).eval().requires_grad_(False)
        return encoders

    @cached_property
    def _tokenizers(self) -> dict[str, WatchedTokenizer]:
        return {name: WatchedTokenizer(self._loaded(name)) for name in self.design.components(TOKENIZER)}

    def _loaded(self, name: str, **options: Any) -> Any:
        import transformers

        transformers.logging.disable_progress_bar()
        library, kind = self.design.index[name]
        if library != "transformers" or not hasattr(transformers, kind):
            raise ModelError(f"{name} is a {library}.{kind}. Only the classes of transformers are run. Upgrade that.")
        folder = next(iter(self._part_files(name).values())).parent
        try:
            with quiet():
                return getattr(transformers, kind).from_pretrained(folder, **options)
        except (OSError, ImportError, KeyError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
            raise ModelError(f"{folder} does not load ({str(error).strip()}). Copy or download it again.") from error

    def _files(self, *prefixes: str) -> dict[str, Path]:
        names = [name for name in self.design.components(*prefixes) if name not in self.design.configs]
        return {f"{name}/{file}": path for name in names for file, path in self._part_files(name).items()}

    def _part_files(self, name: str) -> dict[str, Path]:
        """A network has its weights in one format, out of all that a repository may offer."""
        prefix = f"{self.prefix}{name}/"
        if name.startswith(ENCODER) or (self.repository.has(prefix + CONFIG) and not name.startswith(TOKENIZER)):
            return self._component(name).files()
        if not (files := sorted(file for file in self.repository.names(prefix) if not file.startswith("."))):
            raise ModelError(f"{self.repository} is incomplete: it has no {prefix}. Copy or download it again.")
        return {file: self.repository.path(prefix + file) for file in files}

    def _component(self, name: str) -> Component:
        if (found := Component.find(self.repository, prefix := f"{self.prefix}{name}/")) is None:
            raise ModelError(f"{self.repository} is incomplete: it has no {prefix}{CONFIG}. Copy or download it again.")
        return found


def _settings(config: Path) -> dict[str, Any]:
    """Without the notes on how it was saved."""
    found = settings(LocalRepository(str(config.parent)).json(config.name))
    return {key: value for key, value in found.items() if key not in ("dtype", "torch_dtype", "transformers_version")}
