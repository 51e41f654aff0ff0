import numpy as np
import pytest
import webdataset

from xyzflow.storage.errors import StorageError
from xyzflow.storage.images import ImageLayout, ImageStore
from xyzflow.storage.verify import verify

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(256, size=(18, 3, 8, 8), dtype=np.uint8)
LATENTS = RANDOM.normal(size=(18, 2, 4, 2, 2)).astype(np.float32)
LABELS = np.arange(18) % 3
UNREADABLE = [1, 4, 5, 6, 7, 13]  # all of shard 1 among them
KEPT = np.setdiff1d(np.arange(18), UNREADABLE)
PIXELS = ImageLayout((3, 8, 8), None, ("cat", "dog", "émeu"), 4)
ENCODED = ImageLayout((3, 8, 8), (4, 2, 2), PIXELS.classes, 4)


def prepare(workdir, layout, views=2):
    artifact = workdir.artifact("prepare", {})
    with artifact.working(18):
        store = ImageStore.create(artifact.folder, layout, 18)
        for shard in (made := store.missing()):
            rows = KEPT[shard == KEPT // 4]
            images = None if layout.latent_shape and shard > 2 else IMAGES[rows]
            latents = LATENTS[rows, :views] if layout.latent_shape else None
            store.write(shard, images, LABELS[rows], latents, [f"{i}.jpg" for i in UNREADABLE if i // 4 == shard])
        artifact.finish()
    return ImageStore.open(artifact.folder), made


def test_pixels_are_indexed_without_the_skipped_ones(workdir):
    store, _ = prepare(workdir, PIXELS)
    assert (len(store), store.image_count, store.layout) == (12, 12, PIXELS)
    assert store.skipped() == [f"{i}.jpg" for i in UNREADABLE]
    assert workdir.artifacts()[0].status().done == 18
    order = np.random.default_rng(0).permutation(12)
    images, labels = store.read_images(order)
    np.testing.assert_array_equal(images, IMAGES[KEPT[order]], strict=True)
    np.testing.assert_array_equal(labels, LABELS[KEPT[order]], strict=True)
    with pytest.raises(StorageError, match="no latents"):
        store.read_latents(order)


@pytest.mark.parametrize("views", [1, 2])
def test_latent_data_keeps_pixels_for_its_first_shards(workdir, views):
    store, _ = prepare(workdir, ENCODED, views)
    assert (len(store), store.image_count) == (12, 7)
    latents, labels = store.read_latents(np.arange(12)[::-1])
    np.testing.assert_array_equal(latents, LATENTS[KEPT[::-1], :views].astype(np.float16), strict=True)
    np.testing.assert_array_equal(labels, LABELS[KEPT[::-1]])
    np.testing.assert_array_equal(store.read_images(np.arange(7))[0], IMAGES[KEPT[:7]])
    with pytest.raises(StorageError, match="no image 7"):
        store.read_images(np.array([7]))


def test_plain_webdataset_reads_the_images(workdir):
    shards = sorted(map(str, (prepare(workdir, PIXELS)[0].folder.path / "images").iterdir()))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode().to_tuple("images.npy", "cls"))
    np.testing.assert_array_equal([image for image, _ in samples], IMAGES[KEPT])
    assert [label for _, label in samples] == LABELS[KEPT].tolist()


def test_a_damaged_shard_shifts_no_index_and_is_remade_alone(workdir, harm):
    folder = prepare(workdir, ENCODED)[0].folder
    harm(folder.path / "latents/000002.tar")
    with pytest.raises(StorageError, match=r"000002.tar \(shard 2\)"):
        ImageStore.open(folder).read_latents(np.arange(8))
    assert len(verify(workdir, repair=True)) == 1
    store, made = prepare(workdir, ENCODED)
    assert made == [2]
    np.testing.assert_array_equal(store.read_latents(np.arange(12))[0], LATENTS[KEPT].astype(np.float16))


def test_a_shard_that_does_not_fit_is_refused(workdir):
    store = ImageStore.create(workdir.folder, ENCODED, 18)
    images, labels, latents = IMAGES[:4], LABELS[:4], LATENTS[:4]
    for arguments, message in [
        ((images, labels, latents, ["extra.jpg"]), "covers 4 items"),
        ((images, labels, None), "needs latents"),
        ((images / 255, labels, latents), "uint8"),
        ((images, labels + 1, latents), "Label 3"),
        ((images, labels, latents * np.nan), "Sample 0 holds NaN"),
    ]:
        with pytest.raises(StorageError, match=message):
            store.write(0, *arguments)
    assert store.missing() == [0, 1, 2, 3, 4]


def test_classes_are_renamed_without_making_a_shard_again(workdir):
    store, _ = prepare(workdir, PIXELS)
    store.rename(["a", "b", "c"])
    assert store.layout.classes == ImageStore.open(store.folder).layout.classes == ("a", "b", "c")
    with pytest.raises(StorageError, match="3 classes, not 2"):
        store.rename(["a", "b"])
    with pytest.raises(StorageError, match="laid out as"):
        ImageStore.create(store.folder, ImageLayout((3, 8, 8), None, ("x", "y", "z"), 5), 18)
    assert ImageStore.open(store.folder).layout.classes == ("a", "b", "c")
    (store.folder.path / "images/000002.tar").unlink()
    verify(workdir, repair=True)
    store, made = prepare(workdir, PIXELS)
    assert (store.layout, made, verify(workdir)) == (PIXELS, [2], [])
