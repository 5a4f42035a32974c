"""About a minute of random programs, every find so far, and that a fault is caught and shrunk."""

import subprocess
import sys
from pathlib import Path

import plant
import pytest
import torch
from judge import judge
from program import SAME_BITS, Input, Program
from shrink import shrunk


@pytest.mark.parametrize("chosen", ["0:80", "80:160", "--finds"])
def test_programs_give_eagers_answer(chosen):
    # In a process of its own, which takes the simulator for its CUDA driver.
    command = [sys.executable, Path(__file__).with_name("run.py"), chosen]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 0 on " not in done.stdout.replace("(", " ")


def test_a_wrong_zero_is_found_and_shrunk(monkeypatch):
    def adds_zero_after_neg(module, _):
        negates = any("neg" in str(node.target) for node in module.graph.nodes)
        return lambda *x: tuple(y + 0 if negates else y for y in module(*x))

    def fails(program):
        return "wrong sign" in judge(program, ["cpu"], adds_zero_after_neg).complaint

    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    lines = ("v0 = x0 * 2", "v1 = -v0", "v2 = v1.flip(0)")
    program = Program(
        (Input("x0", (9, 4), values="ties"),), lines, {"v1": SAME_BITS, "v2": SAME_BITS}
    )
    assert fails(program)
    assert shrunk(program, fails).lines == ("v0 = x0", "v1 = -v0")


@pytest.mark.parametrize(("file", "right", "_"), plant.FAULTS.values(), ids=plant.FAULTS)
def test_each_fault_can_still_be_planted(file, right, _):
    assert (plant.ROOT / "src/rewrite" / file).read_text().count(right) == 1
