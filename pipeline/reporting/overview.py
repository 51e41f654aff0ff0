"""Which model won an evaluation or a study, with the table and pictures that show it. Both UIs display this."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from ...storage.folder import Folder
from . import markdown
from .results import PLOT, SAMPLES, Results, Row, aligned, decimals

SHOWN_LETTERS = 300
MEANINGS = {
    "FID": "The Fréchet distance from the samples to the reference images, in Inception's features. Lower is better.",
    "FD": "The Fréchet distance from the samples to the reference images, in a network's features. Lower is better.",
    "steps": "Calls of the network for one image, over all its patches.",
    "IS": "The Inception score: how clear and how varied the samples' classes are. Higher is better.",
    "KID": "The kernel distance to the reference, which few samples do not bias. Lower is better, and may be below 0.",
    "precision": "The share of samples that lie near reference images. Higher is more realistic.",
    "recall": "The share of reference images that lie near samples. Higher is more varied.",
    "class": "The share of samples that show the class asked for.",
    "CLIP": "CLIP's likeness of each sample to its prompt, out of 100. Higher is better.",
    "novelty": "The distance to the nearest training image, against that of unseen images. Below 1 suggests copying.",
    "s/image": "Seconds to sample one image.",
    "passes": "Passes of the teacher's network for one image. A guided call takes two.",
    "step error": "The training loss on held-out trajectories. Lower is better.",
    "image error": "The mean square between the student's and the teacher's results from the same noise.",
}
"""By a table's heading."""


def meanings(headings: Iterable[str]) -> dict[str, str]:
    return {heading: MEANINGS[heading] for heading in headings if heading in MEANINGS}


def best_of(rows: Iterable[Row]) -> Row | None:
    """The row nearest to the reference. Of equal rows the first wins, and one without a number never does."""
    scored = (row for row in rows if row.metrics["frechet_distance"] < float("inf"))
    return min(scored, key=lambda row: row.metrics["frechet_distance"], default=None)


def verdict(best: Row | None, teacher: Row | None, distance: str) -> str:
    """`best` is the best of the rows that are not a teacher: those are what the others are measured against."""

    def score(row: Row) -> str:
        steps = f" in {row.steps} step{'s' * (row.steps > 1)}" if row.steps else ""
        return f"{distance} {decimals(row.metrics['frechet_distance'])}{steps}"

    sentences = [f"Best{' besides the teacher' * bool(teacher)}: {best.name}, with {score(best)}."] if best else []
    return " ".join(sentences + ([f"The teacher has {score(teacher)}."] if teacher else []))


@dataclass(frozen=True)
class Overview:
    verdict: str
    best: Row | None
    teacher: Row | None
    grid: Sequence[Sequence[str]]  # the table's text, headings first
    notes: Sequence[str]
    pictures: dict[str, bytes] = field(default_factory=dict)  # PNGs, by name
    prompts: Sequence[str] = ()  # those of the samples' picture

    @classmethod
    def of_evaluation(cls, results: Results, folder: Folder) -> Self:
        """`folder` holds the evaluation's pictures."""
        teacher = next((row for row in results.rows if row.name == "teacher"), None)
        best = best_of(row for row in results.rows if row is not teacher)
        pictures = {name.removesuffix(".png"): folder.read(name) for name in (SAMPLES, PLOT) if folder.exists(name)}
        notes = [results.title, *results.all_notes()]
        sentences = [verdict(best, teacher, results.distance)]
        if compared := [row for row in results.rows if "teacher_error" in row.metrics]:
            nearest = min(compared, key=lambda row: row.metrics["teacher_error"])
            error = decimals(nearest.metrics["teacher_error"])
            sentences.append(f"Nearest to the teacher's own images: {nearest.name}, with error {error}.")
        return cls(" ".join(sentences), best, teacher, results.grid(), notes, pictures, results.prompts)

    def metrics(self) -> dict[str, float]:
        """The best row's and the teacher's distance and time, as `best_frechet_distance` and so on."""
        return {
            f"{role}_{name}": row.metrics[name]
            for role, row in {"best": self.best, "teacher": self.teacher}.items()
            for name in ("frechet_distance", "seconds_per_image")
            if row and name in row.metrics
        }

    def markdown(self, redacted: Callable[[str], str], table_as_text: bool = False) -> list[str]:
        """The paragraphs, most important first, without the pictures. Escaped text is too late for `redacted`."""
        parts = [f"**{markdown.escaped(redacted(self.verdict))}**"] if self.verdict else []
        grid = [[" ".join(redacted(cell).split()) for cell in row] for row in self.grid]
        if grid[1:] and table_as_text:
            parts.append(markdown.verbatim("\n".join(aligned(grid))))
        elif grid[1:]:
            parts.append(markdown.table(grid, redacted(self.best.name) if self.best else None))
        if terms := meanings(self.grid[0]):
            parts.append("\n".join(f"- **{heading}**: {meaning}" for heading, meaning in terms.items()))
        if self.prompts:
            lines = (
                f"{n}. {markdown.escaped(redacted(text[:SHOWN_LETTERS]))}" for n, text in enumerate(self.prompts, 1)
            )
            parts += ["The prompts of the pictures:", "\n".join(lines)]
        return parts + [f"Notes: {markdown.escaped(redacted(' '.join(self.notes)))}"] * bool(self.notes)
