import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from xyzflow.pipeline.config.data import Data
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.sources import Source

CAPTIONS = ["a cat, asleep", "007", "a cat, asleep", "café", ""]


def png(number):
    Image.new("L", (2, 2), number).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def files(kind):
    beside = {
        "txt": {f"{n}.txt": f"\ufeff{text}\r\n" for n, text in enumerate(CAPTIONS)},
        "json": {f"{n}.json": json.dumps({"caption": text, "label": "x"}) for n, text in enumerate(CAPTIONS)},
        "csv": {
            "metadata.csv": "file_name,label,Text\n" + "".join(f'{n}.png,1,"{t}"\n' for n, t in enumerate(CAPTIONS))
        },
    }[kind]
    images = {f"{n}.png": png(n) for n in range(len(CAPTIONS))}
    return dict(sorted((images | {name: text.encode() for name, text in beside.items()}).items()))


def folder(path, kind):
    for name, content in files(kind).items():
        (path / name).write_bytes(content)
    return path


def tar(path, kind):
    with tarfile.open(path / "shard.tar", "w") as archive:
        for name, content in files(kind).items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path / "shard.tar"


def parquet(path, _):
    pq.write_table(pa.table({"image": [*map(png, range(5))], "caption": CAPTIONS}), path / "rows.parquet")
    return path / "rows.parquet"


@pytest.mark.parametrize(
    ("write", "kind"), [(folder, "txt"), (folder, "csv"), (tar, "txt"), (tar, "json"), (tar, "csv"), (parquet, None)]
)
def test_each_image_gets_its_caption(write, kind, tmp_path):
    source = Source(Data(source=str(write(tmp_path, kind)), captions=True))
    found = {source.image(at).getpixel((0, 0)): source.captions[label] for at, label in enumerate(source.labels)}
    assert found == dict(enumerate(CAPTIONS)) and len(source.captions) == 4 and source.classes == ("0",)


def test_a_changed_caption_changes_the_fingerprint_and_images_without_any_are_refused(tmp_path):
    data = Data(source=str(folder(tmp_path, "txt")), captions=True)
    before = Source(data).fingerprint
    (tmp_path / "3.txt").write_text("a bar")
    assert Source(data).fingerprint != before
    for caption in tmp_path.glob("*.txt"):
        caption.unlink()
    with pytest.raises(PipelineError, match="needs captions"):
        Source(data)
