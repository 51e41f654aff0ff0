"""The loop that every objective shares: averaging, curves, validation, checkpoints and resuming."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...storage.artifacts import CHECKPOINTS
from ...storage.checkpoints import Checkpoint, Checkpoints
from ...storage.manifest import Manifest
from ...storage.scratch import scratch
from ..checkpoint_model import AVERAGE, CheckpointPath, store_shared_parts
from ..config.method import Training
from ..errors import PipelineError
from ..lookup import ATTEMPT
from ..reporting.pictures import captions, grid_labels, optional_picture, picture_grid
from ..reporting.progress import progress
from ..stage import Work
from ..stopping import stop_requests
from .ema import EMA
from .objectives.base import Batch, Objective
from .optimiser import Diverged, Stateful
from .weights import Snapshot, TrainedWeights

log = logging.getLogger(__name__)

GREY_LEVEL = 127.5**-2
"""A mean square error too small to show in an image."""
MAY_CHANGE = {*Training.model_fields, "discriminator_lr", "weight", "start_step"}
"""The keys in which a run may differ from the one that it goes on from."""


class Trainer:
    def __init__(self, objective: Objective, work: Work) -> None:
        self.objective, self.settings, self.relatives = objective, objective.settings, work.relatives
        self.artifact, self.ranks, self.tracker = work.artifact, work.ranks, work.tracker
        self.name = self.artifact.stage
        self.ema = EMA(objective.model, self.settings.ema)
        self.average, self.best = TrainedWeights(self.ema.model.network), Snapshot() if objective.score else None
        self.checkpoints = Checkpoints(self.artifact.folder / CHECKPOINTS)
        self.done = 0
        self.curves: list[tuple[int, dict[str, float]]] = []

    def run(self) -> None:
        settings = self.settings
        self._resume()
        if self.ranks.first and settings.steps:
            store_shared_parts(self.ema.model, self.artifact)
        if self.done == 0:
            self.objective.begin()
            self._validate()  # the curves' and pictures' starting point, and a candidate for the best weights
        with stop_requests() as request, progress(self.name, settings.steps, self.done, self.ranks.first) as bar:
            window: list[dict[str, float]] = []
            for batch, started in self._batches():
                with self.ranks.in_step():
                    metrics, stop = self._step(batch, started, request.asked)
                bar.advance(loss=metrics["loss"])
                window.append(metrics)
                if self.done % settings.log_every == 0 or self.done == settings.steps:
                    self._record({name: sum(row[name] for row in window) / len(window) for name in metrics})
                    window.clear()
                if self.done % settings.validate_every == 0:
                    self._validate()
                if self.done % settings.checkpoint_every == 0 or self.done == settings.steps or stop:
                    self._checkpoint()
                if stop:
                    log.warning(
                        "%s: stopped at step %d, with a checkpoint. Run it again to go on.", self.name, self.done
                    )
                    raise request.ending()
        if self.done not in self._errors():
            self._validate()  # after the checkpoint, since a longer run that starts from it would not validate here
        self._check_progress()
        if self.ranks.first:
            self._finish()

    def _batches(self) -> Iterator[tuple[Batch, float]]:
        """Each batch is read while the step before it runs. With it comes the time at which the wait for it began."""
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.objective.batch, self.done)
            for step in range(self.done, self.settings.steps):
                started = time.perf_counter()
                batch, coming = coming.result(), reader.submit(self.objective.batch, step + 1)
                yield batch, started

    def _step(self, batch: Batch, started: float, stop: bool) -> tuple[dict[str, float], bool]:
        waited = time.perf_counter() - started
        try:
            terms = {name: float(term) for name, term in self.objective.step(self.done, batch).items()}
        except Diverged:
            raise PipelineError(
                f"{self.name} diverged at step {self.done + 1}: the loss or its gradient is not finite. The averaged "
                f"weights and the checkpoints are unspoilt. Lower {self.name}.lr, or set compute.precision=float32."
            ) from None
        self.ema.update(self.done)
        self.done += 1
        metrics: Any = Counter()
        reports = self.ranks.gather((terms, stop))
        for other, _ in reports:
            metrics.update(other)
        pace = {"seconds_per_step": time.perf_counter() - started, "seconds_waiting_for_data": waited}
        return {**metrics, **pace}, any(asked for _, asked in reports)

    def _record(self, metrics: dict[str, float]) -> None:
        self.curves.append((self.done, metrics))
        self.tracker.metrics(metrics, self.done)

    def _validate(self) -> None:
        model = self.ema.model
        if metrics := self.objective.validate(model):
            self._record(metrics)
        if self.best is not None and self._best_step() == self.done:
            self.best.load_state_dict(self.average.state_dict())
        if self.ranks.first:
            with optional_picture(self.name), self.ranks.autocast():
                if model.autoencoder is not None:
                    model.autoencoder.to(self.ranks.device)
                labels, columns = grid_labels(len(model.classes), model.image_size)
                grid = picture_grid(model.sample(labels), columns, captions(labels, model.classes))
                self.tracker.image("samples", grid, self.done)
            self.artifact.update(done=self.done)

    def _best_step(self) -> int:
        name = self.objective.score
        scores = [(row[name], step) for step, row in self.curves if name in row and math.isfinite(row[name])]
        return min(scores, default=(0, 0))[1]

    def _state(self) -> dict[str, Stateful]:
        best: dict[str, Stateful] = {} if self.best is None else {"best": self.best}
        return self.objective.state() | {AVERAGE: self.average} | best

    def _checkpoint(self) -> None:
        if self.ranks.first:
            state = self._state().items()
            tensors = {f"{owner}/{name}": value for owner, part in state for name, value in part.state_dict().items()}
            self.checkpoints.save(self.done, tensors, {"curves": self.curves, "model": self.ema.model.record()})
            self.artifact.update(done=self.done)
        self.ranks.wait()  # a launcher kills the other ranks as soon as one exits

    def _resume(self) -> None:
        """From the latest checkpoint of this run, of one that differs from it only in length, or `resume_from`."""
        steps = self.settings.steps
        stores = [self.checkpoints, *(Checkpoints(other.folder / CHECKPOINTS) for other in self.relatives)]
        stores.sort(key=lambda store: -max((step for step in store.steps() if step <= steps), default=0))
        checkpoint = next(filter(None, (store.latest(at_most=steps) for store in stores)), None)
        if branches := checkpoint is None and self.settings.resume_from is not None:
            checkpoint = self._branching_point()
        if checkpoint is not None:
            for owner, part in self._state().items():
                keys = [key for key in checkpoint.tensors if key.startswith(f"{owner}/")]
                part.load_state_dict({key.removeprefix(f"{owner}/"): checkpoint.tensors[key] for key in keys})
            self.done, self.curves = checkpoint.step, [(step, row) for step, row in checkpoint.meta["curves"]]
            log.info("%s: going on from step %d.", self.name, self.done)
        if len(set(self.ranks.gather(self.done))) > 1:
            raise PipelineError("The processes see different checkpoints. Give all of them one shared work directory.")
        for step, metrics in self.curves:
            self.tracker.metrics(metrics, step)
        if branches:
            self._checkpoint()  # the other run may prune its own
        elif self.ranks.first:
            self.artifact.update(done=self.done)

    def _branching_point(self) -> Checkpoint:
        """The checkpoint in `resume_from`, if its run differs from this one only in how it is optimised."""
        path, ours = CheckpointPath.parse(self.settings.resume_from or ""), self.artifact.settings
        assert path is not None
        checkpoint, manifest = path.read(), Manifest.read(path.artifact)
        if manifest is None or manifest.stage != self.name:
            raise PipelineError(f"{self.name}.resume_from must be a checkpoint of {self.name}, in its stage's folder.")
        free = {ATTEMPT, "generate.count", *(f"{self.name}.{key}" for key in MAY_CHANGE)}
        fixed = [key for key in ours if key not in free and manifest.settings.get(key) != ours[key]]
        if bool(manifest.settings.get(muon := f"{self.name}.muon_lr")) != bool(ours[muon]):
            fixed.append(f"whether it has a {muon}")
        if fixed:
            raise PipelineError(
                f"The run of {self.name}.resume_from differs from this one in {', '.join(fixed)}. Use its config, and "
                "change only its rates, batch and length. For a student's weights alone, use student.init_from."
            )
        return checkpoint

    def _errors(self) -> dict[int, float]:
        return {step: row[self.objective.error] for step, row in self.curves if self.objective.error in row}

    def _check_progress(self) -> None:
        name, errors = self.objective.error, self._errors()
        if (
            self.best is None
            and 0 in errors
            and not errors[self.done] <= self.objective.tolerance * errors[0] + GREY_LEVEL
        ):
            raise PipelineError(
                f"{self.name} ended worse than it began: its {name} went from {errors[0]:.3g} to "
                f"{errors[self.done]:.3g}. Lower {self.name}.{'muon_lr' if self.settings.muon_lr else 'lr'}, or raise "
                f"{self.name}.steps if the run was very short."
            )

    def _finish(self) -> None:
        model, kept = self.ema.model, self.done
        if self.best is not None:
            kept = self._best_step()
            self.average.load_state_dict(self.best.state_dict())
            self.tracker.metrics({"best_step": kept}, self.done)
            if kept:
                log.info("%s: keeping the weights of step %d, which validated best.", self.name, kept)
            elif self.done:
                log.warning("%s: no step validated better than the start, which is kept. Try a lower rate.", self.name)
        metrics = {name: value for step, row in self.curves if step == kept for name, value in row.items()}
        with scratch() as folder:
            model.save(folder)
            self.artifact.finish(folder, step=kept, figures=metrics)
