"""Runs the examples of the README and of each page, in order, in a folder of the page's own.

An example may use the names in PRELUDE and the files that `folder` makes. A block with no language
is output or a diagram, unless it is a Balun program.
"""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch

import balun

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```" in p.read_text()]

PRELUDE = """
import balun, numpy, torch
from torch import nn

model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
inputs = (x := torch.randn(1, 3, 224, 224),)
"""
OWN_PRELUDES = {
    "rewrites.md": """
cell, readout = nn.Linear(12, 8), nn.Linear(8, 2)
x, h, ys = torch.randn(256, 3, 4), torch.zeros(3, 8), []
"""
}
PROBLEM = """
import torch
Model = torch.nn.Linear
get_init_inputs = lambda: [8, 4]
get_inputs = lambda: [torch.rand(2, 8)]
"""
# The tests are themselves run by make, check_wheel.sh tries pip, and benchmarks are cut short.
SHELL = """
set -euo pipefail
make() { command make --dry-run -C "$ROOT" "$@" >/dev/null; }
pip() { test "$1" = install && test -f "$ROOT/$2/pyproject.toml"; }
balun() {
  [ "$1" != bench ] || set -- "$@" --against eager --budget 0.01 problem.py
  command balun "$@"
}
"""
C_PROGRAM = """
#include <assert.h>
#include <balun.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {{ {} }}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, build, prefix, installed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROOT", str(ROOT))
    monkeypatch.setenv("PATH", f"{prefix}/bin:{build}/bin", prepend=":")
    Path("examples").symlink_to(ROOT / "examples")
    Path("problem.py").write_text(PROBLEM)
    Path("picture.rgb").write_bytes(bytes(224 * 224 * 3))
    torch.save(torch.nn.Linear(8, 4).state_dict(), "weights.pt")
    record = next(ROOT.glob("records/h100/cumsum-reverse-balun-*.json"))
    Path("saved-page.txt").write_text(f"A published record:\n{record.read_text()}")
    times = {"mean": 9, "min": 8, "max": 10, "hardware": "NVIDIA H100 80GB HBM3"}
    baseline = {"level1": {"91_cumsum_reverse.py": times}}
    Path("baseline_time_torch.json").write_text(json.dumps(baseline))
    yield
    balun.allow_rnn(False)
    torch._dynamo.reset()


def shell(script):
    subprocess.run(["bash", "-c", SHELL + script], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, folder):
    names = {}
    exec(PRELUDE + OWN_PRELUDES.get(page.name, ""), names)
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh":
            shell(text)
        elif language == "c":
            Path("main.c").write_text(C_PROGRAM.format(text))
            shell("cc -Wall -Werror main.c $(pkg-config --cflags --libs balun); ./a.out")
        elif language == "cmake":
            Path("CMakeLists.txt").write_text(text)
            shell("cmake -B out; cmake --build out")
        elif text.startswith("balun 1"):
            sizes = re.findall(r"^size (\w+)", text, re.MULTILINE)
            assert balun._core.infer(text, "cpu", dict.fromkeys(sizes, 2))
        else:
            assert not language, f"no way to run {language}"
