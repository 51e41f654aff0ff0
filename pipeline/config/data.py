from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from .section import Count, Section, Whole


def _grey_or_colour(value: Any) -> Any:
    if value in (2, "2"):
        raise ValueError("must be 1 for grey or 3 for colour")
    return value


def _file_or_names(value: Any) -> Any:
    if not all(type(item) in (str, int) for item in (value if isinstance(value, list | tuple) else [value])):
        raise ValueError("must be a file or a list of names, with quotes around names such as true and null")
    return value


class Data(Section):
    source: str | None = Field(
        None, min_length=1, description="`digits`, `fashion-mnist`, an image folder or zip, tars, parquet or IDX files"
    )
    size: Whole | None = Field(None, ge=2, le=2048, description="Side of the images; by default the teacher's")
    channels: Annotated[Whole, BeforeValidator(_grey_or_colour)] | None = Field(
        None, ge=1, le=3, description="1 or 3; by default the teacher's, or 3"
    )
    pad: bool = Field(False, description="Centre each image on black, instead of resizing and cropping it")
    autoencoder: str | None = Field(None, description="Hub name or folder; by default the teacher's, or none")
    flip: bool = Field(False, description="Train on mirrored images too")
    labelled: bool = Field(True, description="false ignores the source's classes")
    captions: bool = Field(False, description="Read captions in place of classes; by default for a text teacher")
    label_column: str | None = Field(
        None, min_length=1, description="The column of a metadata or parquet file with the classes or captions"
    )
    class_names: Annotated[tuple[str, ...] | str, BeforeValidator(_file_or_names)] | None = Field(
        None, description="A list, or a file with one class a line, in the order of the labels"
    )
    limit: Count | None = Field(None, description="Use only this many images, with each class in proportion")
    shard_size: Whole = Field(1024, ge=1, le=100_000, description="Images in a shard")
