import subprocess
import sys
import textwrap

import numpy as np
import pytest

from xyzflow.storage.artifacts import Workdir
from xyzflow.storage.trajectories import Layout, TrajectoryStore


@pytest.fixture
def workdir(tmp_path):
    return Workdir(tmp_path / "run")


@pytest.fixture(params=["zarr", "webdataset"])
def layout(request):
    return Layout((2, 4, 4), (0, 25, 50), (1.0, 0.5, 0.0), 8, request.param)


@pytest.fixture(scope="session")
def truth():
    """States and labels of 64 trajectories."""
    random = np.random.default_rng(0)
    return random.normal(size=(64, 3, 2, 4, 4)).astype(np.float32), random.integers(1000, size=64)


@pytest.fixture
def generate(truth):
    """Fill a store as the generate stage does. Returns its artifact, and the rows that had to be made."""

    def generate(workdir, layout, count):
        artifact, made = workdir.artifact("generate", {"format": layout.format}), []
        with artifact.working(count, shared=True):
            store = TrajectoryStore.create(artifact.folder, layout, count)
            for shard in store.missing(count):
                rows = store.rows(shard, count)
                store.write(shard, rows, truth[0][rows], truth[1][rows])
                made += rows
            artifact.finish()
        return artifact, made

    return generate


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 5 // 9] ^= 1
    path.write_bytes(data)


HARMS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "bit flipped": _flip,
}


@pytest.fixture(params=HARMS)
def harm(request):
    return HARMS[request.param]


@pytest.fixture
def flip():
    return _flip


@pytest.fixture
def spawn():
    """Start Python code in a process of its own, with pipes for stdin and stdout."""
    processes = []

    def spawn(code, *arguments, prefix=(), **options):
        command = [*prefix, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.wait()
        process.stdin.close()
        process.stdout.close()


@pytest.fixture
def holder(spawn):
    """A process that works on the artifact distill {} and claims its piece 3, until it is killed."""

    def holder(workdir, shared=False, **options):
        code = """
            import sys
            from xyzflow.storage.artifacts import Workdir
            artifact = Workdir(sys.argv[1]).artifact("distill", {})
            with artifact.working(10, shared=sys.argv[2] == "True"), artifact.claim("3") as mine:
                artifact.update(done=4)
                print(mine, flush=True)
                sys.stdin.read()
        """
        process = spawn(code, workdir, shared, **options)
        assert process.stdout.readline() == "True\n"
        return process

    return holder
