"""Real processes that skip the imports: they are forked from a server that has done those once."""

import multiprocessing
import os
from multiprocessing.connection import Connection

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "xyzflow.pipeline.runner",
        "xyzflow.pipeline.tracking.mlflow_run",
        "accelerate",
        "sklearn.datasets",
        "torchmetrics.image",
        "transformers.models.resnet.modeling_resnet",
    ]
)

# The child cannot import the tests, so it gets this as text.
_CHILD = """
import os, runpy, signal, sys, torch

os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.clear()
os.environ.update(environment)
torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", torch.get_num_threads())))
if output:
    os.dup2(output.fileno(), 2)
moved = {str(number): str(descriptor.fileno()) for number, descriptor in descriptors.items()}
sys.argv[1:] = [moved.get(word, word) for word in arguments]
(runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")
"""


class Forked:
    """Stands in for `flows.children.spawn` and its result. `program` is a module or a script."""

    def __init__(self, program, arguments, environment=None, output=None, pass_fds=()):
        given = {
            "program": str(program),
            "arguments": list(map(str, arguments)),
            "environment": {**os.environ, **(environment or {})},
            "output": output and Connection(os.dup(output.fileno())),  # a connection carries any open file
            "descriptors": {number: Connection(os.dup(number)) for number in pass_fds},
        }
        self._process = _processes.Process(target=exec, args=(_CHILD, given), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def kill(self):
        self._process.kill()
