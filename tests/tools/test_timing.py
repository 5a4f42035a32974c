"""The two protocols, on simulated clocks, and on a GPU if there is one."""

import pytest
import torch

from balun.tools import machine, timing

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class FakeGpu:
    """Two streams, each a time in milliseconds at which its work ends."""

    def __init__(self, monkeypatch):
        self.current = self.other = 0.0
        self.log = []
        gpu = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.time = gpu.current

            def synchronize(self):
                pass

            def elapsed_time(self, later):
                return later.time - self.time

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)
        monkeypatch.setattr(torch, "empty", lambda *sizes, **options: self)

    def synchronize(self):
        self.current = max(self.current, self.other) + 0.2  # A host that is slow to wake.

    def fill_(self, value):
        self.log.append("flush")
        self.current += 0.1

    def work(self, hidden=0.0):
        self.other = self.current + hidden
        self.current += 1 if "call" in self.log else 500
        self.log.append("call")


def test_cuda_trials_exclude_warm_up_and_flushes(monkeypatch):
    gpu = FakeGpu(monkeypatch)
    assert timing.time_on_cuda(gpu.work) == pytest.approx([1e-3] * 100)
    assert gpu.log[:210] == ["flush", "call"] * 105


def test_work_on_another_stream_is_refused(monkeypatch):
    gpu = FakeGpu(monkeypatch)
    with pytest.raises(timing.HiddenWorkError, match=r"0\.5 ms"):
        timing.time_on_cuda(lambda: gpu.work(hidden=1.5))


def test_cpu_contenders_take_turns_within_their_budgets(monkeypatch):
    order = []
    monkeypatch.setattr(timing, "time_once", lambda device, call: order.append(call()) or order[-1])
    samples = timing.time_interleaved({"fast": lambda: 1, "slow": lambda: 4}, budget=8)
    assert samples == {"fast": [1] * 8, "slow": [4] * 3}
    assert order == [1, 4, 1, 1, 1, 1, 4, 1, 1, 1, 4]


@pytest.mark.cuda
@needs_gpu
def test_a_real_side_stream_is_refused_unless_it_is_joined():
    side, x = torch.cuda.Stream(), torch.rand(4096, 4096, device="cuda")

    def call(join):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.mm(x, x)
        if join:
            torch.cuda.current_stream().wait_stream(side)

    assert len(timing.time_on_cuda(lambda: call(True), trials=10)) == 10
    with pytest.raises(timing.HiddenWorkError):
        timing.time_on_cuda(lambda: call(False), trials=10)


@pytest.mark.cuda
@needs_gpu
def test_measuring_ceilings_leaves_the_precision_alone():
    before = machine.precision("cuda")
    assert {"copy", "tf32", "bfloat16"} <= machine.measure_ceilings("cuda", "float32").keys()
    assert machine.precision("cuda") == before
