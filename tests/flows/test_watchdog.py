import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from xyzflow.flows.launch import LOOPBACK


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    """For each case, the exit status and the log of the ranks that did no wrong."""
    command = [sys.executable, Path(__file__).with_name("stuck_ranks.py"), tmp_path_factory.mktemp("logs")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("frozen_in_a_step", "No answer for 2 s from rank 1 on {host}."),
        ("stuck_in_a_step", "A training step has waited 2 s for rank 2 on {host}."),
        ("stuck_before_a_step", "A training step has waited 8 s for rank 1 on {host}."),
        ("frozen_outside_a_step", "No answer for 2 s from rank 2 on {host}."),
        ("frozen_while_the_others_work", "No answer for 2 s from rank 1 on {host}."),
        ("frozen_with_the_store", "No answer for 2 s from rank 0 on {host}, where the ranks meet."),
        ("killed", "lost its connection to a rank that has ended"),
    ],
)
def test_the_others_end_and_say_why_when_a_rank_stops_answering(endings, case, cause):
    statuses, logs = zip(*endings[case], strict=True)
    assert statuses == (1, 1)
    assert cause.format(host=socket.gethostname()) in "".join(logs)


def test_collectives_reach_every_rank_and_sums_are_in_place(endings):
    assert endings["collectives"] == [[0, ""]] * 3


@pytest.mark.parametrize("case", ["slow_first_step", "long_wait_outside_a_step", "first_goes_on_alone"])
def test_a_rank_that_is_only_busy_is_waited_for(endings, case):
    assert endings[case] == [[0, ""]] * 3
