"""Large CPU buffers, on huge pages and reused once their owner drops them.

Faulting fresh memory in costs more than most kernels do. The blocks are PyTorch's own storages, so
that outputs stay ordinary resizable tensors. PyTorch does not say when the last tensor on a storage
dies, so the pool keeps a reference to each and looks at whether it is the only one.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from operator import attrgetter

import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from balun import _core

SMALLEST_BYTES = 1 << 20  # malloc reuses smaller blocks well enough.
MOST_BLOCKS = 256
SWEEP_SECONDS = 1.0
# Sweeps that find a block idle before the system may take its pages, and before it is freed.
RECLAIMABLE_AFTER, FREED_AFTER = 2, 60


class Block:
    def __init__(self, size: int) -> None:
        self.storage = torch.UntypedStorage(size, device="cpu")
        self.size = size
        self.address = self.storage.data_ptr()
        self.idle_sweeps = 0
        self.references = sys.getrefcount(self.storage)
        _core.advise_huge_pages(self.address, size)

    def is_idle(self) -> bool:
        return (
            torch._C._storage_Use_Count(self.storage._cdata) == 1
            and sys.getrefcount(self.storage) == self.references
        )

    def is_intact(self) -> bool:
        """False if its owner resized it, shared it with other processes or lent it to NumPy."""
        storage = self.storage
        return (
            storage.nbytes() == self.size
            and storage.resizable()
            and storage.data_ptr() == self.address
        )


class Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.blocks: list[Block] = []  # The least recently used first.
        self.limit = 0  # The most bytes that recent calls have had live at once.
        self.sweeping = False

    def take(self, size: int, or_more: bool = False) -> torch.UntypedStorage:
        with self.lock:
            latest = self.blocks[::-1]
            for block in sorted(latest, key=attrgetter("size")) if or_more else latest:
                fits = block.size >= size if or_more else block.size == size
                if fits and block.is_idle() and block.is_intact():
                    self.blocks.remove(block)
                    block.idle_sweeps = 0
                    break
            else:
                self.make_room(size)
                block = Block(size)
            self.blocks.append(block)
            if not self.sweeping:
                sweeper = threading.Thread(
                    target=self.keep_sweeping, name="balun-pool", daemon=True
                )
                with suppress(RuntimeError):  # No thread is to be had, so the next call tries.
                    sweeper.start()
                    self.sweeping = True
            return block.storage

    def make_room(self, size: int) -> None:
        idle = [block for block in self.blocks if block.is_idle()]
        held = size + sum(block.size for block in self.blocks)
        self.limit = max(self.limit, held - sum(block.size for block in idle))
        for block in idle:
            if held > self.limit:
                self.blocks.remove(block)
                held -= block.size
        del self.blocks[: 1 - MOST_BLOCKS]

    def sweep(self) -> None:
        with self.lock:
            for block in self.blocks[:]:
                block.idle_sweeps = block.idle_sweeps + 1 if block.is_idle() else 0
                if block.idle_sweeps == FREED_AFTER or (
                    block.idle_sweeps and not block.is_intact()
                ):
                    self.blocks.remove(block)
                    self.limit = sum(kept.size for kept in self.blocks)
                elif block.idle_sweeps == RECLAIMABLE_AFTER:
                    _core.advise_reclaimable(block.address, block.size)

    def keep_sweeping(self) -> None:
        while True:
            time.sleep(SWEEP_SECONDS)
            with self.lock:
                self.sweep()
                if not self.blocks:
                    self.sweeping = False
                    return


shared = Pool()
# A child has neither the sweeper nor the thread that may hold the lock.
os.register_at_fork(after_in_child=shared.__init__)  # type: ignore[misc]


def takes(size: int) -> bool:
    return size >= SMALLEST_BYTES and os.environ.get("BALUN_POOL") != "0"


def tensor(
    size: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    empty: torch.Tensor = _empty_strided_cpu((0,), (1,), dtype)
    return empty.set_(shared.take(size), 0, shape, strides)


def workspace(size: int) -> torch.Tensor:
    """It comes back when the call ends, so any block that is large enough will do."""
    empty: torch.Tensor = _empty_strided_cpu((0,), (1,), torch.uint8)
    return empty.set_(shared.take(size, or_more=True), 0, (size,), (1,))
