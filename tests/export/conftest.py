"""Exported models are run as on a bare machine: with no compiler, and no kernel cache."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import balun


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_compiler(monkeypatch):
    """Call it once the exporting is done."""

    def remove():
        for name in ("CC", "BALUN_NVRTC", "BALUN_CACHE_DIR"):
            monkeypatch.setenv(name, "/dev/null/missing")

    return remove


@pytest.fixture
def run(tmp_path, build):
    """balun-run on arrays or files. Returns its outputs, or if it must fail, what it said."""

    def run(folder, *inputs, flags=(), fails=False, before=()):
        files = []
        for index, value in enumerate(inputs):
            files.append(value if isinstance(value, Path) else tmp_path / f"input{index}.npy")
            if not isinstance(value, Path):
                np.save(files[-1], np.asarray(value))
        out = tmp_path / "deep" / "out"
        command = [*before, build / "bin/balun-run", folder, *files, "-o", out, *flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert done.returncode == fails, done.stderr
        written = (out / f"output{i}.npy" for i in range(len(list(out.glob("*")))))
        return done.stderr if fails else [np.load(file) for file in written]

    return run


@pytest.fixture(scope="session")
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).eval().requires_grad_(False)


@pytest.fixture(scope="session")
def exported(network, tmp_path_factory):
    """`network`, for inputs of f32[4, 6]. Tests must not change it."""
    folder = tmp_path_factory.mktemp("models") / "network.balun"
    balun.export(network, torch.randn(4, 6), folder, threads=2)
    return folder
