"""A MODEL on disk: `model.json`, `model.safetensors` and, for a latent model, `autoencoder/`; for prompts, `text/`.

A student that has left its teacher's weights as they were holds those in `network/`.
An exported pipeline holds the same things under diffusers' names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..autoencoder import Autoencoder, as_pipelines_use_it, find_autoencoder
from ..condition import Classes, Condition
from ..context import Context
from ..diffusion.denoiser import ClassDenoiser, Denoiser, empty_network
from ..diffusion.solver_model import Extent
from ..diffusion.student import WEIGHTS_APART, DiffusionStudent, NetworkCall, Origin, StudentNetwork
from ..diffusion.text.encoders import TextEncoders
from ..diffusion.text.prompts import Prompts
from ..diffusion.text.spec import PipelineSpec
from ..diffusion.text.text_denoiser import TextDenoiser
from ..errors import ModelError
from ..fast.hardware import best_dtype
from ..files import component
from ..files.component import Component
from ..files.repository import Repository, Source, open_repository
from ..files.weights import (
    HOST,
    Placement,
    check_finite,
    each_tensor,
    file_digest,
    fingerprint,
    make_room,
    weights_fingerprint,
)
from ..grid import Grid
from ..model import AUTOENCODER, DESCRIPTION, FORMAT, NETWORK, TEXT, WEIGHTS, Model, PatchwiseModel
from ..networks.base import Network
from ..networks.plugin import CODE, build_network
from ..networks.transformer import Size, Transformer
from ..portable.plans import Learned, decoded
from ..portable.rounded_layers import why_not_8_bits
from ..schedule import Schedule

VERSIONS = {"size": 1, "network": 2, "teacher_network": 3, "learned": 4, WEIGHTS_APART: 4}
"""By the newest key: for the transformer, a user's network, a diffusers teacher's, and that one's newer parts."""


class FileNames(NamedTuple):
    description: str
    weights: str
    autoencoder: str
    text: str = f"{TEXT}/"


NATIVE = FileNames(DESCRIPTION, WEIGHTS, f"{AUTOENCODER}/")
EXPORTED = FileNames(f"transformer/{component.CONFIG}", f"transformer/{component.WEIGHTS}", "vae/")
EXPORTED_PIPELINE = FileNames("xyzflow.json", "", "")  # which names the others, as the pipeline's class decides them
LAYOUTS = NATIVE, EXPORTED_PIPELINE, EXPORTED
SERVING, DECODER, RANGES = "serving", "decoder/", "ranges.json"
"""The description's key for the settings of what a student gained after training, and those parts' names."""


@dataclass(frozen=True)
class StoredModel:
    """A model whose description has been read, but none of its weights."""

    repository: Repository
    layout: FileNames
    record: dict[str, Any]

    @classmethod
    def find(cls, repository: Repository) -> Self | None:
        for layout in LAYOUTS:
            if repository.has(layout.description):
                record = component.settings(repository.json(layout.description))
                if layout is NATIVE or record.get("format") == FORMAT:
                    check_record(record, f"{repository}/{layout.description}")
                    return cls(repository, layout._replace(**record.get("files", {})), record)
        return None

    @classmethod
    def open(cls, source: Source) -> Self:
        repository = open_repository(source)
        found = cls.find(repository)
        if found:
            return found
        if repository.has("model_index.json"):
            raise ModelError(f"{repository} is a diffusers pipeline, not a MODEL. To distil it, set teacher.source.")
        if repository.has("model.onnx") or repository.has("model.pt2"):
            raise ModelError(f"{repository} is a graph, which runs as its README.md shows. Name the MODEL behind it.")
        if repository.has("manifest.json"):
            raise ModelError(
                f"{repository} is not a model yet, or is another stage's. `xyzflow status WORKDIR` tells. While a "
                "stage trains, you can name one of the folders in its checkpoints/."
            )
        raise ModelError(
            f"{repository} is not a model: it has no {DESCRIPTION}. "
            "`xyzflow status WORKDIR` lists the path of every finished teacher and student."
        )

    def weights(self) -> Path:
        if not self.repository.has(self.layout.weights):
            raise ModelError(f"{self.repository} is incomplete: it has no {self.layout.weights}. Copy it again.")
        return self.repository.path(self.layout.weights)

    def autoencoder(self) -> Component | None:
        if not self.record.get("autoencoder"):
            return None
        return self._autoencoder_in(self.layout.autoencoder)

    def _autoencoder_in(self, prefix: str) -> Component:
        patchwise = "teacher_network" not in self.record  # if its copy gives no scale, it was trained at the default
        found = find_autoencoder(self.repository, prefix, default_scale=patchwise)
        return as_pipelines_use_it(found) if isinstance(self.condition(), Prompts) else found

    @property
    def transformer(self) -> tuple[Size | None, Grid]:
        """Of a patch-wise model. A user's own network has no size."""
        return Size(**self.record["size"]) if "size" in self.record else None, Grid(**self.record["grid"])

    def tensors(self, placement: Placement = HOST) -> dict[str, Tensor]:
        """A student's steps and its LoRA stay in float32."""
        tensors = {}
        with self.repository.unchanged(self.layout.weights):
            make_room(self.weights())
            for name, tensor in each_tensor(self.weights()):
                exact = name.startswith("steps.") or ".lora_" in name
                tensors[name] = (placement.in_float32() if exact else placement).take(tensor)
        check_finite(tensors, self.repository)
        return tensors

    def weights_fingerprint(self) -> str:
        with self.repository.unchanged(self.layout.weights):
            return weights_fingerprint(self.weights())

    def weights_file(self) -> tuple[str, int]:
        """Its SHA-256 and its size."""
        with self.repository.unchanged(self.layout.weights):
            return file_digest(self.weights()), self.weights().stat().st_size

    def condition(self) -> Condition:
        spec = self.record.get("teacher_network", {}).get("denoiser", {}).get("pipeline")
        if spec is None:
            return Classes(tuple(self.record["classes"]))
        return Prompts(TextEncoders(PipelineSpec(**spec), self.repository, self.layout.text))

    def serving(self, settings: dict[str, Any]) -> Self:
        """With the parts of these settings, in place of those that it names. With none, it is as it was trained."""
        return replace(self, record=self.record | {SERVING: settings, "ranges": None})

    @property
    def teachers_dtype(self) -> torch.dtype:
        """That in which the teacher's network is stored."""
        return getattr(torch, Origin(**self.record.get("origin", {})).dtype)

    def load(
        self,
        plugin: bool | str = False,
        condition: Condition | None = None,
        placement: Placement = HOST,
        base: Component | None = None,
    ) -> Model:
        """A network of a user's own is built by `plugin`: a `FILE.py:function`, or True to run the model's code.

        A stage gives the `condition` by which its stored integers go, and its teacher's network as the `base`.
        """
        stored, serving = self.autoencoder(), self.record.get(SERVING, {})
        if "student.decoder" in serving:
            stored = self._autoencoder_in(serving_folder(serving) + DECODER)
        autoencoder = Autoencoder.of(stored, placement) if stored else None
        if "teacher_network" in self.record:
            model: Model = self._diffusion_student(condition or self.condition(), autoencoder, placement, base)
        else:
            network = self._network(plugin, placement)
            model = PatchwiseModel(network, autoencoder=autoencoder, **patchwise_fields(self.record))
        model.network.to(placement.device).requires_grad_(False)
        ranges = self.record.get("ranges")
        if "student.precision" in serving:
            ranges = self.repository.json(serving_folder(serving) + RANGES)
        if ranges:
            model.use_8_bits(decoded(ranges))
        return model

    def ready(self, trusted: bool, device: torch.device, dtype: torch.dtype | None) -> Model:
        """To sample, as after `Model.to`. Its weights are read in the precision in which they will run."""
        placement = placement_for(device, dtype)
        if dtype is None and self.record.get("learned", {}).get("ranges") and not why_not_8_bits(device):
            placement = Placement(device, best_dtype(device))
        return self.load(trusted, placement=placement).to(device, dtype)

    def _network(self, plugin: bool | str, placement: Placement) -> Network:
        (size, grid), classes = self.transformer, len(self.record["classes"])
        if size is None:
            source = plugin if isinstance(plugin, str) else self._own_code(plugin)
            network = build_network(source, self.record["network"]["options"], grid, classes).float()
            placement = placement.in_float32()  # it runs under autocast
        else:
            extras = [bool(self.record.get(key)) for key in ("has_history_bias", "has_step_embedding")]
            with torch.device("meta"):
                network = Transformer(size, grid, classes, *extras)
        with self._fitting():
            network.load_state_dict(self.tensors(placement), assign=True)
        return network

    def _diffusion_student(
        self, condition: Condition, autoencoder: Autoencoder | None, placement: Placement, base: Component | None
    ) -> DiffusionStudent:
        record, own = self.record, self.record["teacher_network"]
        base = (base or self._base()) if record.get(WEIGHTS_APART) else None
        with self._fitting():
            described = own["denoiser"]
            module = base.load(placement) if base else empty_network(described["kind"], described["config"])
            calls = [NetworkCall(**call) for call in own["calls"]]
            filters, learned = [*map(torch.tensor, own["weights"])], Learned.of(record.get("learned", {}))
            network = StudentNetwork(_denoiser(module, described, condition), calls, filters, learned)
            network.base, tensors = base, self.tensors(placement)
            if "steps.0" not in tensors:  # an export holds only the diffusers network, with any LoRA merged
                module.load_state_dict(tensors, assign=True)
            else:
                if own["lora_rank"]:
                    network.add_lora(own["lora_rank"])
                held = network.state_dict()
                network.load_state_dict({name: held[name] for name in network.stored_apart()} | tensors, assign=True)
        return DiffusionStudent(
            network,
            Extent((record["grid"]["channels"], record["grid"]["size"], record["grid"]["width"])),
            condition,
            autoencoder,
            own["guidance"],
            tuple(record["teacher_times"]),
            record["context"]["own_history"],
            Origin(**record.get("origin", {})),
            bool(record.get("bounded")),
        )

    def _base(self) -> Component:
        base = Component.find(self.repository, f"{NETWORK}/")
        if base is None:
            raise ModelError(f"{self.repository} is incomplete: it has no {NETWORK}/{component.CONFIG}. Copy it again.")
        return base

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (KeyError, RuntimeError, TypeError) as error:
            raise ModelError(
                f"{self.repository} is damaged: its weights do not fit its {self.layout.description}. Copy it again."
            ) from error

    def _own_code(self, trusted: bool) -> str:
        source, names = self.record["network"]["source"], self.record["network"]["files"]
        if not trusted:
            raise ModelError(
                f"{self.repository} has a network of its own, and loading it runs {source}. If you trust that code "
                f"(see its folder {CODE}/), pass trust_remote_code=True, or --trust-remote-code on the command line."
            )
        home, _, function = source.rpartition(":")
        paths = {name: self.repository.path(f"{CODE}/{name}") for name in names}
        return f"{paths[home]}:{function}" if paths else source


def placement_for(device: torch.device, dtype: torch.dtype | None) -> Placement:
    """Of the weights of a model that a user asks for in this dtype."""
    dtype = dtype or torch.float32
    return Placement(device, best_dtype(device) if dtype.itemsize == 1 else dtype)


def serving_folder(settings: dict[str, Any]) -> str:
    return f"{SERVING}/{fingerprint(settings)[:12]}/"


def check_record(record: dict[str, Any], origin: object) -> None:
    if record.get("format") != FORMAT:
        raise ModelError(f"{origin} does not describe an XYZFlow model. Check which folder you gave.")
    version = record.get("version")
    if version != max((number for key, number in VERSIONS.items() if key in record), default=1):
        raise ModelError(f"{origin} has model format {version}, which this release cannot read. Upgrade xyzflow.")
    try:
        patchwise_fields(record)
        Grid(**{key: value for key, value in record["grid"].items() if key != "width"})
        if version == VERSIONS["size"]:
            Size(**record["size"])
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{origin} is damaged ({error}). Copy the model again.") from error


def patchwise_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Those of a `PatchwiseModel`, but for its networks."""
    return {
        "schedule": Schedule(tuple(map(tuple, record["times"]))),
        "context": Context(**record["context"]),
        "classes": tuple(record["classes"]),
        "guidance": record["guidance"],
        "teacher_times": record["teacher_times"] and tuple(record["teacher_times"]),
        "bounded": bool(record.get("bounded")),
        "more_schedules": tuple(map(tuple, record.get("more_schedules", ()))),
        "unguided": bool(record.get("unguided")),
    }


def _denoiser(module: Any, record: dict[str, Any], condition: Condition) -> Denoiser:
    if isinstance(condition, Prompts):
        return TextDenoiser(module, condition)
    return ClassDenoiser(module, len(condition), record["null_class"], record["guided_channels"])


def optional_packages(record: dict[str, Any]) -> list[str]:
    """Those that are installed here, and without which the model would give other images."""
    pipeline = record.get("teacher_network", {}).get("denoiser", {}).get("pipeline", {})
    marked = pipeline.get("kind", "").startswith("StableDiffusionXL") and find_spec("imwatermark")
    return ["invisible-watermark"] if marked else []
