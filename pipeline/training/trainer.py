"""The loop that every objective shares: averaging, curves, validation, checkpoints and resuming."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ...models.model import Model
from ...storage.artifacts import CHECKPOINTS
from ...storage.checkpoints import Checkpoint, CheckpointPath, Checkpoints
from ...storage.manifest import Manifest
from ...storage.scratch import scratch
from ..cache import ATTEMPT
from ..config.method import Training
from ..errors import PipelineError
from ..interrupts.stopping import stop_requests
from ..migration import checkpoint_tensors, training_settings
from ..reporting.pictures import optional_picture, preview
from ..reporting.progress import progress
from ..work import Work
from .checkpoint_model import AVERAGE, read_checkpoint, store_shared_parts
from .checkpoint_writer import CheckpointWriter
from .ema import EMA
from .metric_window import MetricWindow
from .objectives.base import Batch, Objective
from .optimiser import Optimiser, Stateful
from .weights import Snapshot, TrainedWeights

log = logging.getLogger(__name__)

MAY_CHANGE = {*Training.model_fields, "discriminator_lr", "weight", "start_step"}
"""The keys in which a run may differ from the one that it goes on from."""


class Trainer:
    def __init__(self, objective: Objective, work: Work) -> None:
        self.objective, self.settings, self.relatives = objective, objective.settings, work.relatives
        self.artifact, self.ranks, self.tracker = work.artifact, work.ranks, work.tracker
        self.name = self.artifact.stage
        self.ema = EMA(objective.model, self.settings.ema, self.ranks, objective.optimiser.owners)
        self.best = Snapshot() if objective.score and self.ranks.first else None
        self.checkpoints = Checkpoints(self.artifact.folder / CHECKPOINTS)
        self.writer, self.window = CheckpointWriter(self.checkpoints, self.artifact), MetricWindow(self.ranks)
        self.done = 0
        self.curves: list[tuple[int, dict[str, float]]] = []

    def run(self, finish: Callable[[Model], object] = lambda _: None) -> None:
        """`finish` may add to the model that is kept."""
        self._resume()
        shared = store_shared_parts(self.objective.model, self.artifact) if self.ranks.first else []
        if self.done == 0:
            self.objective.begin()
            self._validate()  # the curves' and pictures' starting point, and a candidate for the best weights
        self._train()
        if self.done not in self._errors():
            self._validate()  # after the checkpoint, since a longer run that starts from it would not validate here
        errors, cause = self._errors(), self.objective.why_not_the_start
        if cause and self._best_step() == 0:
            raise PipelineError(f"No step of {self.name} validated better than its start, and {cause}.")
        self.objective.check_result(self.name, errors.get(0), errors[self._kept_step()])
        with self.ema.whole() as model:
            if self.ranks.first:
                self._finish(model, shared, finish)

    def _train(self) -> None:
        settings, shown = self.settings, dict[str, float]()
        bar = progress(self.name, settings.steps, self.done, self.ranks.first)
        with stop_requests() as request, self.writer, bar as steps:
            for batch, started in self._batches():
                with self.ranks.in_step():
                    metrics, stop = self._step(batch, started, request.asked)
                if metrics:
                    self._record(metrics)
                    shown = {"loss": metrics["loss"]}
                steps.advance(1, **shown)
                if self._due(settings.validate_every):
                    self._validate()
                last = stop or self.done == settings.steps
                if last or self._due(settings.checkpoint_every):
                    self.checkpoint(wait=last)
                if stop:
                    log.warning(
                        "%s: stopped at step %d, with a checkpoint. Run it again to go on.", self.name, self.done
                    )
                    raise request.ending()
                self.writer.check()

    def _due(self, *intervals: int) -> bool:
        return any(self.done % interval == 0 for interval in intervals)

    def _batches(self) -> Iterator[tuple[Batch, float]]:
        """Each batch is read while the step before it runs. With it comes the time at which the wait for it began."""
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.objective.batch, self.done)
            for step in range(self.done, self.settings.steps):
                started = time.perf_counter()
                batch, coming = coming.result(), reader.submit(self.objective.batch, step + 1)
                yield batch, started

    def _step(self, batch: Batch, started: float, asked: bool) -> tuple[dict[str, float], bool]:
        """Returns the metrics if they are to be logged, and whether any rank was `asked` to stop.

        It waits for the device only if something is then logged, validated or saved.
        """
        settings, waited, vote = self.settings, time.perf_counter() - started, self.ranks.vote(asked)
        try:
            terms = self.objective.step(self.done, batch)
        except torch.linalg.LinAlgError:  # an earlier step may have spoilt a loss's running statistics
            self._check_gradients()
            raise
        self.ema.update(self.done)
        self.done += 1
        stop, logs = vote(), self._due(settings.log_every) or self.done == settings.steps
        if stop or logs or self._due(settings.validate_every, settings.checkpoint_every):
            self._check_gradients()
        pace = self.objective.once(seconds_per_step=time.perf_counter() - started, seconds_waiting_for_data=waited)
        self.window.add(terms | pace)
        return self.window.read() if logs else {}, stop

    def _check_gradients(self) -> None:
        optimisers = (part for part in self.objective.state().values() if isinstance(part, Optimiser))
        failed = max(int(optimiser.failed_steps) for optimiser in optimisers)
        if failed:
            raise PipelineError(
                f"{self.name} diverged at step {self.done + 1 - failed}: the loss or its gradient is not finite. The "
                f"averaged weights and the checkpoints are unspoilt. Lower {self.name}.lr, or set "
                "compute.precision=float32."
            ) from None

    def _record(self, metrics: dict[str, float]) -> None:
        self.curves.append((self.done, metrics))
        self.tracker.metrics(metrics, self.done)

    def _validate(self) -> None:
        with self.ema.whole() as model:
            self._record(self.objective.validate(model))
            if self.best is not None and self._kept_step() == self.done:
                self.best.load_state_dict(TrainedWeights(model.network).state_dict())
            if self.ranks.first:
                self._show(model)
                self.artifact.update(done=self.done)

    def _show(self, model: Model) -> None:
        with optional_picture(self.name), self.ranks.autocast():
            if model.autoencoder is not None:
                model.autoencoder.to(*self.ranks.placement)
            self.tracker.image("samples", preview(model, self.ranks.batches.sampled), self.done)

    def _scores(self) -> dict[int, float]:
        name = self.objective.score or ""
        return {step: row[name] for step, row in self.curves if name in row and math.isfinite(row[name])}

    def _best_step(self) -> int:
        scores = self._scores()
        return min(scores, key=scores.__getitem__, default=0)

    def _kept_step(self) -> int:
        if self.objective.score is None:
            return self.done
        scores, best = self._scores(), self._best_step()
        return max([best, *(step for step in scores if scores[step] < self.objective.slack * scores[best])])

    def _state(self, average: Model) -> dict[str, Stateful]:
        best: dict[str, Stateful] = {} if self.best is None else {"best": self.best}
        return self.objective.state() | {AVERAGE: TrainedWeights(average.network)} | best

    def checkpoint(self, wait: bool) -> None:
        """The first rank copies the state to its host, and writes that in the background."""
        self.writer.wait()  # so that it holds one copy at a time
        tensors: dict[str, Tensor] = {}
        with self.ema.whole() as model:
            for owner, part in self._state(model).items():
                own, changes = part.state_dict(), not isinstance(part, Optimiser | Snapshot)
                if self.ranks.first:
                    tensors |= {f"{owner}/{name}": it.detach().to("cpu", copy=changes) for name, it in own.items()}
            if self.ranks.first:
                self.writer.start(self.done, tensors, {"curves": [*self.curves], "model": model.record()})
        if wait:
            self.writer.wait()
            self.ranks.wait()  # a launcher kills the other ranks as soon as one exits

    def _resume(self) -> None:
        """From the latest checkpoint of this run, of one that differs from it only in length, or `resume_from`."""
        steps = self.settings.steps
        stores = [self.checkpoints, *(Checkpoints(other.folder / CHECKPOINTS) for other in self.relatives)]
        stores.sort(key=lambda store: -max((step for step in store.steps() if step <= steps), default=0))
        checkpoint = next(filter(None, (store.latest(at_most=steps) for store in stores)), None)
        branches = checkpoint is None and self.settings.resume_from is not None
        if branches:
            checkpoint = self._branching_point()
        if len(set(self.ranks.gather(checkpoint and checkpoint.step))) > 1:
            raise PipelineError("The processes see different checkpoints. Give all of them one shared work directory.")
        if checkpoint is not None:
            tensors = checkpoint_tensors(checkpoint.tensors, self.artifact.settings)
            with self.ema.whole() as model:
                for owner, part in self._state(model).items():
                    keys = [key for key in tensors if key.startswith(f"{owner}/")]
                    part.load_state_dict({key.removeprefix(f"{owner}/"): tensors[key] for key in keys})
            self.done, self.curves = checkpoint.step, [(step, row) for step, row in checkpoint.meta["curves"]]
            log.info("%s: going on from step %d.", self.name, self.done)
        for step, metrics in self.curves:
            self.tracker.metrics(metrics, step)
        if branches:
            self.checkpoint(wait=True)  # the other run may prune its own
        elif self.ranks.first:
            self.artifact.update(done=self.done)

    def _branching_point(self) -> Checkpoint:
        """The checkpoint in `resume_from`, if its run differs from this one only in how it is optimised."""
        path, ours = CheckpointPath.parse(self.settings.resume_from or ""), self.artifact.settings
        assert path is not None
        checkpoint, manifest = read_checkpoint(path), Manifest.read(path.artifact)
        if manifest is None or manifest.stage != self.name:
            raise PipelineError(f"{self.name}.resume_from must be a checkpoint of {self.name}, in its stage's folder.")
        free = {ATTEMPT, "generate.count", *(f"{self.name}.{key}" for key in MAY_CHANGE)}
        theirs = training_settings(path.artifact, manifest, self.objective.model.shape)
        fixed = [key for key in ours if key not in free and theirs.get(key) != ours[key]]
        muon = f"{self.name}.muon_lr"
        if bool(theirs.get(muon)) != bool(ours[muon]):
            fixed.append(f"whether it has a {muon}")
        if fixed:
            raise PipelineError(
                f"The run of {self.name}.resume_from differs from this one in {', '.join(fixed)}. Use its config, and "
                "change only its rates, batch and length. For a student's weights alone, use student.init_from."
            )
        return checkpoint

    def _errors(self) -> dict[int, float]:
        return {step: row[self.objective.error] for step, row in self.curves if self.objective.error in row}

    def _finish(self, model: Model, shared: list[str], finish: Callable[[Model], object]) -> None:
        kept = self._kept_step()
        if self.best is not None:
            TrainedWeights(model.network).load_state_dict(self.best.state_dict())
            self.tracker.metrics({"best_step": kept}, self.done)
            if kept:
                why = "validated best" if kept == self._best_step() else "are the latest to pass validation"
                log.info("%s: keeping the weights of step %d, which %s.", self.name, kept, why)
            elif self.done:
                log.warning("%s: no step validated better than the start, which is kept. Try another rate.", self.name)
        metrics = {name: value for step, row in self.curves if step == kept for name, value in row.items()}
        finish(model)
        with scratch() as folder:
            model.save_weights(folder)
            self.artifact.finish(folder, kept=shared, step=kept, figures=metrics)
