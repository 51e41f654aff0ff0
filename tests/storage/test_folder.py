import hashlib
import pickle
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from xyzflow.storage.errors import MissingError, StorageError
from xyzflow.storage.folder import Folder


class Mounted(LocalFileSystem):
    """A URL with real directories and writes in place, as SFTP has."""

    protocol = "mounted"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("mounted://"))


fsspec.register_implementation("mounted", Mounted, clobber=True)


@pytest.fixture(params=["", "file://", "memory://", "mounted://"])
def folder(request, tmp_path):
    return Folder(f"{request.param}{tmp_path}/my run [1]")


def test_files_are_written_listed_and_removed(folder):
    assert (folder.exists(), folder.list(), folder.size()) == (False, [], 0)
    folder.write("a/b/c", b"old")
    folder.write("a/b/c", b"12345")
    folder.write_json("é.json", {"x": [1]})
    assert folder.list() == ["a", "é.json"]
    assert (folder / "a").files() == {"b/c": 5}
    assert folder.read_json("é.json") == {"x": [1]}
    assert folder.read_ranges([("a/b/c", 1, 2), ("a/b/c", 4, 9), ("a/b/c", 7, 1), ("no", 0, 1)]) == [
        b"23",
        b"5",
        b"",
        b"",
    ]
    assert folder.fingerprint("a/b/c") == {"sha256": hashlib.sha256(b"12345").hexdigest(), "bytes": 5}
    assert pickle.loads(pickle.dumps(folder)).read("a/b/c") == b"12345"
    folder.remove("a/b/c")
    folder.remove("a/b/c")
    for name in "a/b", "a", "":
        folder.remove_if_empty(name)
    assert folder.list() == ["é.json"]
    with pytest.raises(MissingError, match="a/b/c"):
        folder.read("a/b/c")


def test_an_uploaded_directory_comes_back_as_a_local_one(folder, tmp_path):
    source = Folder(tmp_path / "source")
    source.write("vae/weights", b"w")
    folder.upload(source.path)
    folder.write("checkpoints/big", b"c")
    with folder.local() as path:
        assert (path / "vae/weights").read_bytes() == b"w"
        assert (path / "checkpoints").exists() == folder.is_local
    assert path.exists() == folder.is_local


def test_local_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ada")
    assert Folder("runs/../a/").path == tmp_path / "a"
    assert Folder("~/runs").path == Path("/home/ada/runs")
    assert Folder("not/yet/made").free_bytes() > 0
    assert Folder("memory://a").free_bytes() is None


@pytest.mark.parametrize(
    "url",
    ["s3://key:hunter2@bucket/a", "s3://key:hun/hunter2@bucket", "s3://hunter2@bucket", "s3://b/a?secret=hunter2"],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(url):
    with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY") as refusal:
        Folder(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("location", "message"),
    [("", "empty"), ("s3:/bucket/a", "two slashes"), ("s3://", "no folder"), ("nosuch://a", "not known")],
)
def test_a_mistyped_location_is_explained(location, message):
    with pytest.raises(StorageError, match=message):
        Folder(location).list()


def test_a_name_cannot_leave_its_folder(tmp_path):
    with pytest.raises(StorageError, match="outside"):
        Folder(tmp_path / "a").remove("../b")


def test_a_file_in_place_of_the_folder_is_explained(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(StorageError, match="A file stands where a folder is needed"):
        Folder(tmp_path / "run").write("a/b", b"")


def test_a_folder_without_permission_is_explained(tmp_path, spawn):
    (tmp_path / "run").mkdir(0o555)
    code = """
        import os, sys
        from xyzflow.storage.errors import StorageError
        from xyzflow.storage.folder import Folder
        if os.getuid() == 0:
            os.setuid(65534)  # root may write anywhere
        try:
            Folder(sys.argv[1]).write("file", b"")
        except StorageError as error:
            print(error)
    """
    assert "Check its permissions" in spawn(code, tmp_path / "run").stdout.read()


def test_a_killed_writer_leaves_the_old_file_and_its_leftover_is_swept(tmp_path, spawn):
    folder = Folder(tmp_path)
    folder.write("file", b"old")
    code = """
        import os, sys
        from xyzflow.storage.folder import Folder
        os.fsync = lambda _: (print(flush=True), sys.stdin.read())
        Folder(sys.argv[1]).write("file", b"new")
    """
    writer = spawn(code, folder)
    writer.stdout.readline()
    folder.sweep()
    assert len(list(tmp_path.iterdir())) == 2  # a live writer keeps its temporary file
    assert folder.list() == ["file"]
    writer.kill()
    writer.wait()
    folder.sweep()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_a_missing_file_does_not_hash_as_an_empty_one(tmp_path, protocol):
    folder = Folder(f"{protocol}{tmp_path}")
    folder.write("empty", b"")
    assert folder.fingerprint("empty") == {"sha256": hashlib.sha256().hexdigest(), "bytes": 0}
    with pytest.raises(MissingError):
        folder.fingerprint("absent")
    assert folder.problem("absent", folder.fingerprint("empty")) == "is missing"
