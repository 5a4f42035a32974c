"""What the process holds stays flat. BALUN_TEST_LONG=1 makes the counts 100,000 and 1,000."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from balun import sessions

LONG = bool(os.environ.get("BALUN_TEST_LONG"))


class Heap(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [("figures", ctypes.c_size_t * 10)]


def census():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    figures = mallinfo().figures
    return {
        "heap bytes": figures[4] + figures[7],
        "Python blocks": sys.getallocatedblocks(),
        "kernels": Path("/proc/self/maps").read_text().count("memfd:balun"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def growth(step, warm, count):
    for index in range(warm):
        step(index)
    before = census()
    for index in range(warm, warm + count):
        step(index)
    grown = {name: value - before[name] for name, value in census().items()}
    print(f"{count} rounds: {grown}")
    assert max(grown["kernels"], grown["descriptors"], grown["threads"]) <= 0
    return grown


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def program(x):
    return (x + 1).cumsum(0) * 2


def test_calls():
    fast, x = torch.compile(program, backend="balun"), torch.ones(8)
    grown = growth(lambda _: fast(x), 10, 100_000 if LONG else 20_000)
    assert grown["heap bytes"] < 64 << 10 and grown["Python blocks"] < 1000


def test_ever_new_shapes():
    fast = torch.compile(torch.neg, backend="balun", dynamic=True)
    x = torch.ones(1, dtype=torch.int8).expand(250_000)
    count = 100_000 if LONG else 2000
    grown = growth(
        lambda index: fast(x[: len(x) - index]), 2 * sessions.MOST_SPECIALISATIONS, count
    )
    assert grown["heap bytes"] < 256 << 10 and grown["Python blocks"] < 1000


def test_compiles_that_are_dropped():
    """Dynamo keeps a little of each, so this counts only kernels, descriptors and threads."""

    def cycle(_):
        torch.compiler.reset()
        assert torch.compile(program, backend="balun")(torch.ones(8))[-1] == 32

    growth(cycle, 3, 1000 if LONG else 5)


def test_a_long_chain_of_views_needs_no_deep_recursion():
    def turn(x):
        for _ in range(600):
            x = x.t()
        return x, x + 1

    x = torch.randn(2, 3)
    view, total = torch.compile(turn, backend="balun", options={"strict": True})(x)
    assert view.data_ptr() == x.data_ptr() and torch.equal(total, x + 1)
