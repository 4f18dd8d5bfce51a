from collections import deque

import pytest

from baselines.postprocess.crf import memory

SHAPE = 1000, 1000


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setattr(memory, "_kept", blocks := deque())
    return blocks


def test_memory_is_reused_only_after_its_last_view_is_dropped():
    row = memory.empty(SHAPE)[0].view("u1")
    address = row.ctypes.data
    assert (other := memory.empty(SHAPE)).ctypes.data != address
    del row
    assert memory.empty(SHAPE).ctypes.data == address
    assert address % 64 == other.ctypes.data % 64 == 0


def test_the_kept_memory_is_bounded(kept):
    arrays = [memory.empty((10, *SHAPE)) for _ in range(12)]
    arrays.clear()
    assert memory.MAX_KEPT_BYTES / 2 < sum(map(len, kept)) <= memory.MAX_KEPT_BYTES
