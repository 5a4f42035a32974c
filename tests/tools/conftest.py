"""Small problem files, and the command line called in this process."""

import copy
from types import SimpleNamespace

import pytest

from balun.tools.cli import main

PROBLEM = """
import os, time, torch

batch_size = {batch_size}
shape = (batch_size, {width})

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, 16)

    def forward(self, x):
        {forward}

def get_inputs():
    print("chatter that must not reach the results")
    return [torch.rand(shape)]

def get_init_inputs():
    return [shape[1]]
"""

GPU_RESULT = {
    "problem": "densenet121-transition",
    "level": "",
    "observed_at": "2026-04-01T10:00:00.000Z",
    "source_sha256": "0" * 64,
    "dtype": "float32",
    "precision": {"conv": "tf32", "matmul": "ieee"},
    "batch_size": 128,
    "shrunk_from": None,
    "inputs": [{"shape": [128, 32, 256, 256], "dtype": "float32"}],
    "outputs": [{"shape": [], "dtype": "float32"}],
    "mutates": True,
    "subject": "balun",
    "machine": {
        "device": "cuda",
        "system": "Linux",
        "python": "3.12.3",
        "torch": "2.11.0",
        "balun": "0.1.0",
        "variables": {},
        "vendor": "nvidia",
        "product": "NVIDIA H100 80GB HBM3",
        "architecture": "sm_90",
        "memory_bytes": 85_000_000_000,
    },
    "ceilings": {
        "copy": 2e12,
        "fill": 3e12,
        "read": 2e12,
        "float32": 50e12,
        "tf32": 400e12,
        "bfloat16": 600e12,
    },
}


def passed(seconds):
    timing = dict.fromkeys(["seconds", "mean", "median"], seconds)
    timing |= {"samples": 100, "std": seconds / 100, "minimum": seconds, "maximum": seconds * 2}
    return {
        "status": "passed",
        "timing": timing,
        "check": {"error": 1e-6, "passes_kernelbench": True},
    }


@pytest.fixture
def gpu_result():
    """An invented result, shaped as `bench --json` prints one on a GPU."""
    kernels = [
        {"flops": 0, "bytes": 3e8, "tf32": False, "conditional": False},
        {"flops": 2e10, "bytes": 1, "tf32": False, "conditional": False},
        {"flops": 1.2e11, "bytes": 1, "tf32": True, "conditional": False},
        {"flops": 1e15, "bytes": 1e15, "tf32": False, "conditional": True},
    ]
    contenders = {
        "eager": passed(3e-3),
        "inductor": {"status": "compile_error", "reason": "cannot write /home/someone/cache"},
        "balun": passed(1e-3) | {"reports": [{"kernels": kernels}], "fallbacks": []},
    }
    return copy.deepcopy(GPU_RESULT) | {"contenders": contenders}


@pytest.fixture
def write_problem(tmp_path):
    def write(name, forward="return self.linear(x).relu()", batch_size=8, width=24):
        path = tmp_path / "problems" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PROBLEM.format(forward=forward, batch_size=batch_size, width=width))
        return path

    return write


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert "Traceback" not in out + err
        return SimpleNamespace(code=code, out=out, err=err)

    return run
