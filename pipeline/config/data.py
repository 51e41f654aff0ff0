from pydantic import Field

from .section import Count, Section, Whole


class Data(Section):
    source: str | None = Field(None, description="`digits`, an image folder, WebDataset tars or IDX files")
    size: Whole | None = Field(None, ge=2, le=2048, description="Side of the images; by default the teacher's")
    channels: Whole | None = Field(None, ge=1, le=3, description="1 or 3; by default the teacher's, or 3")
    autoencoder: str | None = Field(None, description="Hub name or folder; by default the teacher's, or none")
    flip: bool = Field(False, description="Train on mirrored images too")
    class_names: str | None = Field(None, description="A file with one class a line, in the order of the labels")
    limit: Count | None = Field(None, description="Use only this many images")
    shard_size: Whole = Field(1024, ge=1, le=100_000, description="Images in a shard")
