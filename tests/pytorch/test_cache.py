"""The kernel cache on disk."""

import os

import pytest
import torch

import balun


def compile_a_kernel(function):
    torch.compiler.reset()
    with balun.record() as recording:
        torch.compile(function, backend="balun")(torch.ones(5))
    return recording.segments[0].report["binaries_compiled"]


def test_entries_that_have_gone_unused_longest_make_room(monkeypatch, tmp_path):
    monkeypatch.setenv("BALUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("BALUN_CACHE_MB", "1")
    assert compile_a_kernel(torch.sin) == 1
    (folder,) = tmp_path.glob("kernels-*")
    (used_again,) = folder.iterdir()
    os.utime(used_again, (1, 1))
    others = [folder / f"{age:016x}" for age in range(8)]
    for age, path in enumerate(others):
        path.write_bytes(bytes(300_000))
        os.utime(path, (1000 - age, 1000 - age))

    assert compile_a_kernel(torch.sin) == 0
    assert compile_a_kernel(torch.cos) == 1
    assert used_again.exists()
    assert [path.exists() for path in others] == [True] * 2 + [False] * 6


def test_a_bad_limit_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("BALUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("BALUN_CACHE_MB", "lots")
    with pytest.raises(RuntimeError, match="BALUN_CACHE_MB is 'lots'"):
        compile_a_kernel(torch.sin)
