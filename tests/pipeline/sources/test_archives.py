import gzip
import io
import os
import shutil
import struct
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image
from sklearn.datasets import load_digits

from xyzflow.pipeline.config.data import Data
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.sources import Source, arrays, memo, read_images

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8), np.uint8)
LABELS = np.array([2, 0, 1, 2, 0, 1], np.uint8)

needs_fashion = pytest.mark.skipif(not arrays.FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def source(path, **settings):
    return Source(Data(source=str(path), **settings))


def read(path, shape=(1, 8, 8), **settings):
    return tuple(map(np.concatenate, zip(*read_images(source(path, **settings), shape), strict=True)))


def pairs(images, labels):
    return sorted((image.tobytes(), int(label)) for image, label in zip(images, labels, strict=True))


def png(index):
    file = io.BytesIO()
    Image.fromarray(IMAGES[index]).save(file, "PNG")
    return file.getvalue()


def write_shards(folder, label=lambda label: {"cls": label}):
    folder.mkdir(exist_ok=True)
    with webdataset.ShardWriter(str(folder / "part-%03d.tar"), maxcount=2, verbose=0) as shards:
        for index in range(6):
            shards.write({"__key__": f"{index:04d}", "png": png(index), **label(int(LABELS[index]))})
    return folder


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def write_idx(path, array):
    content = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def test_digits_are_scikit_learns_from_0_to_255():
    digits = load_digits()
    images, labels = read("digits")
    assert (images.min(), images.max(), source("digits").classes) == (0, 255, tuple("0123456789"))
    assert pairs(np.round(images / 255 * 16), labels) == pairs(digits.images, digits.target)


@pytest.mark.parametrize("pattern", ["", "*.tar", "part-{000..002}.tar", "part-{000,00[12]}.tar"])
def test_webdatasets_own_shards_are_read(tmp_path, pattern):
    write_shards(tmp_path)
    assert source(tmp_path / pattern).classes == ("0", "1", "2")
    assert pairs(*read(tmp_path / pattern)) == pairs(IMAGES, LABELS)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (lambda label: {"json": {"width": 8, "label": label}}, LABELS),
        (lambda label: {"cls": f"\ufeff{label}\r\n".encode()}, LABELS),
        (lambda label: {"json": {"caption": "a cat"}, "txt": "a cat"}, 0 * LABELS),
        (lambda label: {"cls": -1}, 0 * LABELS),
    ],
)
def test_labels_come_from_cls_or_json_or_nowhere(tmp_path, label, expected):
    assert pairs(*read(write_shards(tmp_path, label))) == pairs(IMAGES, expected)


def test_other_members_are_passed_over_and_never_unpickled(tmp_path):
    pickled = f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode()
    members = {"README.md": b"", "./a.PNG": png(0), "./._a.PNG": b"", "./a.mask.png": png(1), "./a.pyd": pickled}
    path = write_tar(tmp_path / "a.TAR", members | {"./a.cls": b"1"})
    assert pairs(*read(path)) == pairs(IMAGES[:1], [1])
    assert not (tmp_path / "ran").exists()


def test_an_unreadable_member_is_named(tmp_path, caplog):
    long = "folder/" * 30 + "b.jpg"
    assert len(read(write_tar(tmp_path / "a.tar", {"a.png": png(0), long: b"<html>"}))[0]) == 1
    assert f"a.tar/{long}: not an image" in caplog.text


def test_a_tar_cut_anywhere_is_noticed(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.png": png(0), "a.cls": b"0", "b.png": png(1), "b.cls": b"1"})
    for size in range(4096, -1, -128):
        os.truncate(path, size)
        with pytest.raises(PipelineError, match=r"a\.tar is cut short"):
            source(path)


def test_a_spoilt_header_is_not_taken_for_the_end(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.png": png(0), "b.png": png(1)})
    path.write_bytes(path.read_bytes().replace(b"b.png", b"c.png"))
    with pytest.raises(PipelineError, match="damaged"):
        source(path)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a.png": png(0), "a.cls": b"0", "b.png": png(1)}, r"a\.tar/b\.png has no label"),
        ({"a.png": png(0), "b.png": png(1), "a.cls": b"0"}, "sample a has 0 images.*--sort=name"),
        ({"a.1.png": png(0), "a.2.png": png(1)}, "sample a has 2 images"),
        ({"a.png": png(0), "a.cls": b"cat"}, "not a whole number"),
        ({"a.png": png(0), "a.cls": b"99999999999"}, "not a whole number"),
        ({"a.png": png(0), "a.json": b'{"label": 1.5}'}, "not a whole number"),
        ({"a.npy": b""}, "holds no images"),
    ],
)
def test_samples_that_would_be_misread_are_refused(tmp_path, members, message):
    with pytest.raises(PipelineError, match=message):
        source(write_tar(tmp_path / "a.tar", members))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("shards/part-{000..003}.tar", r"part-003\.tar does not exist"),
        ("shards/part-{0..99999999999}.tar", "limit of 100,000 shards"),
        ("shards/part-{0.tar", "does not exist"),
        ("pipe:touch ran", "is a command"),
        (".", "Did you mean shards"),
    ],
)
def test_a_wrong_way_to_name_tars_is_explained(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(write_shards(tmp_path / "shards").parent)
    with pytest.raises(PipelineError, match=message):
        source(given)
    assert not (tmp_path / "ran").exists()


def test_training_and_validation_tars_are_not_mixed(tmp_path):
    for name in "pets-train-0.tar", "pets-validation-0.tar":
        write_tar(tmp_path / name, {"a.png": png(0)})
    with pytest.raises(PipelineError, match=r"\*train\*\.tar"):
        source(tmp_path)


def test_the_fingerprint_of_tars_follows_their_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(memo, "SETTLING_SECONDS", -1)

    def fingerprint(name, image, label, **more):
        return source(write_tar(tmp_path / name, {"a.png": png(image), "a.cls": label, **more})).fingerprint

    first = fingerprint("a.tar", 0, b"1")
    assert source(tmp_path / "a.tar").fingerprint == first
    assert pairs(*read(tmp_path / "a.tar")) == pairs(IMAGES[:1], [1])  # from the remembered index
    assert fingerprint("b.tar", 0, b"1", README=b"") == first
    assert len({first, fingerprint("c.tar", 1, b"1"), fingerprint("d.tar", 0, b"2")}) == 3


@pytest.mark.parametrize("suffix", ["-ubyte", "-ubyte.gz"])
def test_an_idx_folder_gives_its_training_pair_and_a_file_its_own(tmp_path, suffix):
    for split, part in ("train", slice(4)), ("t10k", slice(4, 6)):
        write_idx(tmp_path / f"{split}-images-idx3{suffix}", IMAGES[part])
        write_idx(tmp_path / f"{split}-labels-idx1{suffix}", LABELS[part])
    assert pairs(*read(tmp_path)) == pairs(IMAGES[:4], LABELS[:4])
    assert pairs(*read(tmp_path / f"t10k-images-idx3{suffix}")) == pairs(IMAGES[4:], LABELS[4:])
    assert source(tmp_path).classes == ("0", "1", "2")  # the files are named as Fashion-MNIST's are
    assert source(tmp_path, class_names=["a", "b", "c"]).classes == ("a", "b", "c")
    with pytest.raises(PipelineError, match="labels up to 2"):
        source(tmp_path, class_names=["a", "b"])


@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        ("", lambda content: content[:-1], "damaged"),
        ("", lambda content: b"", "damaged"),
        ("", lambda content: b"<!DOCTYPE html><html>", "header is wrong"),
        ("", lambda content: content[:4] + b"\xff" * 12, "over the limit"),
        ("", lambda content: struct.pack(">4I", 0x803, 3, 16, 8) + content[16:], "3 images, but.*6 labels"),
        (".gz", lambda content: content[:-20], "damaged"),
        (".gz", lambda content: content[:99] + bytes([content[99] ^ 1]) + content[100:], "damaged"),
    ],
)
def test_a_damaged_idx_file_is_refused(tmp_path, suffix, spoil, message):
    path = write_idx(tmp_path / f"train-images-idx3-ubyte{suffix}", IMAGES)
    write_idx(tmp_path / "train-labels-idx1-ubyte", LABELS)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(PipelineError, match=message):
        source(tmp_path)


@needs_fashion
def test_fashion_mnist_is_padded_and_has_its_class_names():
    train, test = source("fashion-mnist"), source("fashion-mnist:test")
    assert (len(train), len(test), train.classes[7], test.classes[9]) == (60_000, 10_000, "Sneaker", "Ankle boot")
    images, labels = read("fashion-mnist:test", (1, 32, 32), pad=True, limit=50)
    raw = gzip.decompress((arrays.FASHION / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    assert all(image[0, 2:30, 2:30].tobytes() in raw for image in images)
    assert images.sum() == images[..., 2:30, 2:30].sum()
    assert np.bincount(labels).tolist() == [5] * 10


@needs_fashion
def test_a_users_copy_of_fashion_mnist_is_recognised_by_its_content(tmp_path):
    for path in arrays.FASHION.glob("t10k-*"):
        shutil.copy(path, tmp_path)
    assert source(tmp_path).classes[7] == "Sneaker"


def test_missing_fashion_mnist_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "FASHION", tmp_path)
    with pytest.raises(PipelineError, match="apt install dataset-fashion-mnist"):
        source("fashion-mnist")
