import time

import numpy as np

from xyzflow.pipeline.sources.memo import Stamp, memoized, scanned


def test_scanning_threads_load_their_memos_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load, loading, at_once = np.load, [], []

    def slowly(file, **options):
        loading.append(file)
        time.sleep(0.01)
        at_once.append(len(loading))
        loading.remove(file)
        return load(file, **options)

    def scan(part):
        return int(memoized("test", Stamp(bytes([part]), 0), lambda: {"part": np.array(part)})["part"])

    monkeypatch.setattr(np, "load", slowly)
    assert scanned(scan, 8) == scanned(scan, 8) == list(range(8))
    assert at_once == [1] * 8
