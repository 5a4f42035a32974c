"""The pool reuses a large CPU buffer only when nothing can see it any more."""

import mmap
from pathlib import Path

import pytest
import torch

from balun import pool

COUNT = pool.SMALLEST_BYTES // 4


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    fresh = pool.Pool()
    fresh.sweeping = True  # The tests sweep for themselves.
    monkeypatch.setattr(pool, "shared", fresh)
    return fresh.blocks


def allocate(count=COUNT):
    return pool.tensor(4 * count, (count,), (1,), torch.float32)


def test_compiled_outputs_come_from_the_pool_and_are_ordinary(blocks):
    run = torch.compile(lambda x: x + 1, backend="balun", options={"reference": True})
    for _ in range(4):
        y = run(torch.zeros(COUNT))
    assert len(blocks) == 2
    assert y.data_ptr() in [block.address for block in blocks]
    assert y._base is None
    assert y.untyped_storage().nbytes() == 4 * COUNT
    assert y.resize_(2 * COUNT)[:COUNT].eq(1).all()


def test_variable_turns_the_pool_off(blocks, monkeypatch):
    monkeypatch.setenv("BALUN_POOL", "0")
    run = torch.compile(lambda x: x + 1, backend="balun", options={"reference": True})
    assert run(torch.zeros(COUNT)).eq(1).all()
    assert not blocks


@pytest.mark.parametrize(
    "keep",
    [
        lambda x: x,
        lambda x: x[5:],
        torch.Tensor.detach,
        torch.Tensor.untyped_storage,
        torch.Tensor.__dlpack__,
    ],
    ids=["tensor", "view", "detached", "storage", "capsule"],
)
def test_block_is_reused_only_after_its_last_holder_goes(blocks, keep):
    kept = keep(allocate())
    second = allocate()
    assert second.data_ptr() != blocks[0].address
    address = blocks[0].address
    del kept
    assert allocate().data_ptr() == address
    assert len(blocks) == 2


@pytest.mark.parametrize(
    "alter",
    [
        lambda x: x.resize_(2 * COUNT),
        lambda x: x.untyped_storage().resize_(0),
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
    ],
    ids=["grown", "emptied", "shared", "lent to NumPy"],
)
def test_altered_block_is_not_reused(blocks, alter):
    alter(allocate())
    altered = blocks[0]
    storage = allocate().untyped_storage()
    assert altered not in blocks
    assert storage.resizable()
    assert not storage.is_shared()
    assert storage.nbytes() == 4 * COUNT


def test_lazy_clone_keeps_its_contents():
    clone = torch._lazy_clone(allocate().fill_(1))
    allocate().fill_(2)
    assert clone.eq(1).all()


def test_pool_holds_no_more_than_was_live_at_once(blocks):
    for multiple in (3, 1, 2, 1, 3, 2):
        allocate(multiple * COUNT)
        assert sum(block.size for block in blocks) <= 3 * 4 * COUNT


def test_idle_blocks_are_offered_to_the_system_and_then_freed(blocks, monkeypatch):
    offered = []
    monkeypatch.setattr(
        pool._core, "advise_reclaimable", lambda address, _: offered.append(address)
    )
    busy, idle_address = allocate(), allocate().data_ptr()
    for _ in range(pool.RECLAIMABLE_AFTER):
        pool.shared.sweep()
    assert offered == [idle_address]
    for _ in range(pool.FREED_AFTER):
        pool.shared.sweep()
    assert [block.address for block in blocks] == [busy.data_ptr()]


def test_a_sweeper_that_cannot_start_is_tried_again(monkeypatch):
    tries = []

    def refuse(thread):
        tries.append(thread)
        raise RuntimeError("can't start new thread")

    pool.shared.sweeping = False
    monkeypatch.setattr(pool.threading.Thread, "start", refuse)
    assert [allocate().numel() for _ in range(2)] == [COUNT] * len(tries)


def test_freed_blocks_leave_the_process():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    allocate(64 * COUNT).fill_(1)
    before = resident_bytes()
    for _ in range(pool.FREED_AFTER):
        pool.shared.sweep()
    assert before - resident_bytes() > 48 * pool.SMALLEST_BYTES
