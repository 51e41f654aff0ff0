"""Which row wins: the one that a paired t-test puts ahead of every other. All that names a winner asks here."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from scipy.special import stdtrit

CONFIDENCE = 0.95
DISTANCE, ERROR, PERCEPTUAL = "frechet_distance", "teacher_error", "perceptual_error"
PAIRED = ERROR, PERCEPTUAL


def decimals(value: float) -> str:
    """Two decimals, or two digits where those would hide the differences."""
    return f"{value:.2g}" if 1e-4 <= value < 0.1 else f"{value:.2f}"


def margin(replicates: Sequence[float]) -> float:
    """Half the width of the confidence interval of their mean."""
    quantile = float(stdtrit(len(replicates) - 1, (1 + CONFIDENCE) / 2))
    return quantile * statistics.stdev(replicates) / math.sqrt(len(replicates))


@dataclass(frozen=True)
class Row:
    name: str
    samples: int
    steps: int | None
    metrics: dict[str, float]  # only those that could be computed
    replicates: dict[str, list[float]] = field(default_factory=dict)
    """Independent estimates whose mean is the metric, by group of samples or by seed. They pair up across rows."""

    def __str__(self) -> str:
        """For a sentence."""
        return f'"{self.name}"' if "," in self.name else self.name

    def margin(self, metric: str) -> float | None:
        return margin(self.replicates[metric]) if metric in self.replicates else None


def lead(row: Row, other: Row, metric: str) -> tuple[float, float]:
    """How much lower `row` scores than `other`, and the margin of that. Noise that the rows share cancels."""
    differences = [b - a for a, b in zip(row.replicates[metric], other.replicates[metric], strict=True)]
    return statistics.fmean(differences), margin(differences)


def beats(row: Row, other: Row, metric: str) -> bool:
    difference, noise = lead(row, other, metric)
    return difference > noise


@dataclass(frozen=True)
class Ranking:
    rivals: Sequence[Row]  # neither the teacher nor the floor
    teacher: Row | None
    distance: str  # FID or FD
    real_reference: bool
    scored_alike: bool = True  # in the same features, against the same reference
    fine_tuned: bool = False  # whether a rival is, and so does not aim at the teacher's image from the same noise

    @property
    def by_error(self) -> bool:
        """Whether nearness to the teacher's own images decides."""
        return not (self.real_reference or self.fine_tuned)

    @cached_property
    def metrics(self) -> list[str]:
        """Those that can rank the rows, the deciding one first."""
        order = (ERROR, DISTANCE) if self.by_error else (DISTANCE, ERROR)
        return [metric for metric in order if self.ordered(metric)]

    @cached_property
    def twins(self) -> dict[str, str]:
        """For each row that scores exactly as an earlier one, that one's name."""
        first: dict[tuple[float | None, ...], str] = {}
        twins = {}
        for row in self.rivals:
            scores = row.metrics.get(DISTANCE), row.metrics.get(ERROR)
            if scores != (None, None) and first.setdefault(scores, row.name) != row.name:
                twins[row.name] = first[scores]
        return twins

    def ordered(self, metric: str) -> list[Row]:
        """The rows that have the metric, lowest first, without their twins."""
        rows = [row for row in self.rivals if math.isfinite(row.metrics.get(metric, math.nan))]
        return sorted((row for row in rows if row.name not in self.twins), key=lambda row: row.metrics[metric])

    def obstacle(self, metric: str) -> str | None:
        """Why the rows cannot be compared by this metric."""
        rows = self.ordered(metric)
        if not self.scored_alike:
            return "the rows differ in their features, reference or seeds"
        if len({row.samples for row in rows}) > 1:
            return "the rows differ in their number of images"
        if any(metric not in row.replicates for row in rows):
            return "this evaluation did not measure its noise. Run `xyzflow evaluate` to score its samples anew"
        return None

    def winner_by(self, metric: str) -> Row | None:
        first, *others = self.ordered(metric)
        return None if self.obstacle(metric) or not all(beats(first, other, metric) for other in others) else first

    @cached_property
    def winner(self) -> Row | None:
        return self.winner_by(self.metrics[0]) if self.metrics else None

    @cached_property
    def leader(self) -> Row | None:
        """The row with the lowest score, even if its lead is within the noise."""
        return self.ordered(self.metrics[0])[0] if self.metrics and self.scored_alike else None

    def heading(self, metric: str) -> str:
        return {DISTANCE: self.distance, ERROR: "error", PERCEPTUAL: "perceptual error"}[metric]

    @property
    def verdict(self) -> str:
        if not self.metrics:
            return f"No winner, since no row has an error or an {self.distance}." if self.rivals else ""
        deciding, *further = self.metrics
        sentences = [self._decision(deciding)]
        for metric in further:
            winner = self.winner_by(metric)
            if winner and winner is not self.winner and len(self.ordered(metric)) > 1:
                sentences.append(f"By {self.heading(metric)} alone, {winner} is ahead.")
        if self.teacher and deciding in self.teacher.metrics:
            sentences.append(f"The teacher has {self._score(self.teacher, deciding)}.")
        return " ".join(sentences)

    def _decision(self, metric: str) -> str:
        first, *others = self.ordered(metric)
        if self.obstacle(metric):
            return f"No winner, since {self.obstacle(metric)}."
        if not others:
            return f"{first} has {self._score(first, metric)}."
        tied = [other for other in others if not beats(first, other, metric)]
        rival = (tied or others)[0]
        difference, noise = map(decimals, lead(first, rival, metric))
        if not tied:
            best = "Best besides the teacher" if self.teacher else "Best"
            score = self._score(first, metric)
            return f"{best}: {first}, with {score}. It leads {rival} by {difference}±{noise}."
        more = f" So is its lead over {len(tied) - 1} more." if len(tied) > 1 else ""
        return (
            f"No winner: {first}, with {self._score(first, metric)}, leads {rival} by "
            f"{difference}±{noise}, which is within the noise.{more}"
        )

    def _score(self, row: Row, metric: str) -> str:
        steps = f" in {row.steps} step{'' if row.steps == 1 else 's'}" if row.steps else ""
        return f"{self.heading(metric)} {decimals(row.metrics[metric])}{steps}"
