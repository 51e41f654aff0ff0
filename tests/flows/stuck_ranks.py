"""Runs groups of three real ranks, in each of which something goes wrong. Prints how each rank ended, as JSON.

The ranks are forked, so that torch is imported once.
"""

import json
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import accelerate  # noqa: F401
import torch
from torch import distributed

from xyzflow.pipeline.config.compute import Compute
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.ranks import COLLECTIVE_TIMEOUT, Ranks

TIMEOUT = 2


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def step(ranks, trouble=lambda: None, rank=1):
    with ranks.in_step():
        if ranks.index == rank:
            trouble()
        ranks.sum(torch.ones(1))


def frozen_in_a_step(ranks):
    step(ranks)
    step(ranks, freeze)


def stuck_in_a_step(ranks):
    step(ranks)
    step(ranks, signal.pause, rank=2)


def stuck_before_a_step(ranks):
    step(ranks)
    if ranks.index == 1:
        signal.pause()
    step(ranks)


def frozen_outside_a_step(ranks):
    if ranks.index == 2:
        freeze()
    ranks.wait()


def frozen_while_the_others_work(ranks):
    """If the first rank ends before the last has noticed, the last learns of it at their next collective."""
    if ranks.index == 1:
        freeze()
    if ranks.first:
        signal.pause()
    time.sleep(3 * TIMEOUT)
    ranks.wait()


def frozen_with_the_store(ranks):
    if ranks.first:
        freeze()
    ranks.wait()


def killed(ranks):
    step(ranks, lambda: os._exit(9))


def slow_first_step(ranks):
    step(ranks)
    ranks.wait()  # as between two stages
    step(ranks, lambda: time.sleep(2 * TIMEOUT))


def long_wait_outside_a_step(ranks):
    if ranks.first:
        time.sleep(5 * TIMEOUT)
    ranks.wait()


def first_goes_on_alone(ranks):
    if ranks.first:
        time.sleep(3 * TIMEOUT)


def collectives(ranks):
    for whole in torch.tensor(2.0), torch.arange(10.0), torch.arange(10.0).reshape(2, 5).T:
        own = whole * ranks.index
        assert ranks.sum(own) is own and torch.equal(own, 3 * whole)
    assert ranks.gather([ranks.index]) == [[0], [1], [2]]
    assert ranks.broadcast([ranks.index]) == [0]
    assert ranks.vote(ranks.index == 2)() and not ranks.vote(False)()


CULPRITS = {
    collectives: None,
    frozen_in_a_step: 1,
    stuck_in_a_step: 2,
    stuck_before_a_step: 1,
    frozen_outside_a_step: 2,
    frozen_while_the_others_work: 1,
    frozen_with_the_store: 0,
    killed: 1,
    slow_first_step: None,
    long_wait_outside_a_step: None,
    first_goes_on_alone: None,
}


def be_rank(case, rank, listener, log):
    logging.basicConfig(filename=log, format="%(message)s")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
    serving = {"is_master": True, "master_listen_fd": listener.fileno()} if rank == 0 else {}
    store = distributed.TCPStore(*listener.getsockname(), 3, **serving)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=COLLECTIVE_TIMEOUT)
    ranks = Ranks(Compute(device="cpu", timeout=TIMEOUT))
    ranks.wait()
    time.sleep(TIMEOUT / 2)  # for all to hear of one another
    try:
        case(ranks)
    except PipelineError as error:
        logging.error(error)
        sys.exit(1)
    sys.exit(0)


if __name__ == "__main__":
    folder, pids, endings = Path(sys.argv[1]), {}, {case.__name__: [] for case in CULPRITS}
    for case in CULPRITS:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(3):
                if not (pid := os.fork()):
                    be_rank(case, rank, listener, folder / f"{case.__name__}-{rank}")
                pids[pid] = case, rank
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("Some ranks are still waiting."))
    signal.alarm(240)
    try:
        for pid, (case, rank) in list(pids.items()):
            if rank != CULPRITS[case]:
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                endings[case.__name__].append([status, (folder / f"{case.__name__}-{rank}").read_text()])
                del pids[pid]
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    print(json.dumps(endings))
