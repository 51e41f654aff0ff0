import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from xyzflow.storage import leases
from xyzflow.storage.folder import Folder
from xyzflow.storage.remote import Remote
from xyzflow.storage.trajectories import Layout, TrajectoryStore


def test_one_of_64_ranks_makes_the_store_and_the_others_only_read_it(tmp_path, monkeypatch):
    call, one_at_a_time, writes, deadline = Remote._call, threading.Lock(), [], time.monotonic() + 60

    def with_latency(self, action, url, operation):
        assert time.monotonic() < deadline
        time.sleep(0.02)
        if action == "write":
            writes.append(url)
        with one_at_a_time:  # fsspec's memory is not made for threads
            return call(self, action, url, operation)

    monkeypatch.setattr(Remote, "_call", with_latency)
    folder, layout = Folder(f"memory://{tmp_path}"), Layout((1, 2, 2), (0, 1), (1, 0), 8, "webdataset")
    with ThreadPoolExecutor(64) as ranks:
        stores = list(ranks.map(lambda _: TrajectoryStore.create(folder, layout, 64), range(64)))
    assert {store.layout for store in stores} == {layout}
    assert writes.count(f"{folder}/store.json") == 1
    writes.clear()
    TrajectoryStore.create(folder, layout, 64)
    assert writes == []


def test_pauses_between_attempts_grow_up_to_a_limit(monkeypatch):
    now, pauses = [0.0], []
    monkeypatch.setattr(leases, "time", type("Clock", (), {"monotonic": lambda: now[0], "sleep": pauses.append}))
    monkeypatch.setattr(leases._jitter, "uniform", max)
    for _ in islice(leases.backing_off(), 8):
        now[0] += 0.5
    assert pauses == [1, 2, 4, 8, 16, 20, 20]
