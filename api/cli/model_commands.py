"""Commands on models and samples."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..pipeline.errors import PipelineError
from .options import ModelName

app = typer.Typer()


@app.command()
def sample(
    model: ModelName,
    labels: Annotated[str | None, Option(help="Class numbers or names, such as 3,7. By default a spread.")] = None,
    seed: int = 0,
    repeat: Annotated[int, Option(min=1, max=1000, help="Images for each label.")] = 1,
    guidance: Annotated[str | None, Option(metavar="W", help="A teacher's: one number, or one a patch.")] = None,
    out: Annotated[Path, Option(help="The picture to write. A .gif shows every step.")] = Path("grid.png"),
    trust: Annotated[bool, Option("--trust-remote-code", help="Run the code of a model's own network.")] = False,
) -> None:
    """Sample images, and save them as one picture."""
    from PIL import Image

    if (kind := Image.registered_extensions().get(out.suffix.lower())) not in ("PNG", "JPEG", "WEBP", "GIF"):
        raise PipelineError(f"--out must end in .png, .jpg, .webp or .gif, unlike {out}.")
    from .. import load
    from ..models.fast.hardware import best_device, best_dtype
    from ..models.labels import label_indices
    from ..pipeline.commands.guidance_note import guidance_note
    from ..pipeline.model_source import require_images
    from ..pipeline.reporting.animation import denoising
    from ..pipeline.reporting.pictures import grid_labels, picture_grid, write_picture

    device = best_device()
    loaded = load(model, device, best_dtype(device), trust_remote_code=trust)
    require_images(loaded, model)
    if labels is None:
        asked, columns = grid_labels(len(loaded.classes), loaded.image_size)
    else:
        asked = label_indices(labels, loaded.classes).tolist()
        columns = len(asked) if repeat > 1 and len(asked) > 1 else 0
    if not loaded.is_student:
        print(guidance_note(loaded, model, guidance), file=sys.stderr)
    if kind == "GIF":
        write_picture(out, denoising(loaded, asked * repeat, seed, guidance, columns))
    else:
        picture_grid(loaded.sample(asked * repeat, seed, guidance=guidance), columns).save(file := io.BytesIO(), kind)
        write_picture(out, file.getvalue())
    print(out)


@app.command()
def export(model: ModelName, out: Annotated[Path, Argument(metavar="OUT", help="A new folder.")]) -> None:
    """Write a model as a diffusers pipeline."""
    from ..pipeline.commands import export as exporting

    exporting.export(model, out)
    print(out)


@app.command("import-xar")
def import_xar(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A released or training checkpoint of xAR.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the MODEL.")],
    vae: Annotated[Path | None, Option(metavar="CHECKPOINT", help="KL-16, to turn latents into images.")] = None,
    class_names: Annotated[str | None, Option(metavar="FILE", help="One class a line.")] = None,
) -> None:
    """Convert an xAR checkpoint into a teacher."""
    from ..models.files import xar

    xar.import_xar(checkpoint, out, vae, class_names)
    print(out)


@app.command()
def score(
    samples: Annotated[list[str], Argument(metavar="SAMPLES...", help="Folders of images, or .npz or .npy files.")],
    reference: Annotated[str, Option(help="Real images: an .npz in ADM's format, or any data source.")],
    features: Annotated[str, Option(help="As evaluate.features.")] = "auto",
    size: Annotated[int | None, Option(min=2, max=2048, help="By default that of the first samples.")] = None,
    pad: Annotated[bool, Option("--pad", help="As data.pad.")] = False,
    out: Annotated[str | None, Option(metavar="DIR", help="Where to write the results and pictures.")] = None,
    workdir: Annotated[str | None, Option(metavar="DIR", help="Where to keep features for the next call.")] = None,
) -> None:
    """Score any system's samples, with no config."""
    from ..pipeline.commands import score as scoring

    print(scoring.score(samples, reference, features, size=size, pad=pad, out=out, workdir=workdir).table())
