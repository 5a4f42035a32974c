"""One of PyTorch's own samples for each of its operators. `make opinfo` runs them all."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_sample_of_each_operator():
    pytest.importorskip("expecttest", reason="PyTorch's samples import it")
    program = Path(__file__).with_name("opinfo.py")
    command = [sys.executable, program, "--samples=1", "--dtypes=f32"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    reached, lowered = map(int, re.search(r"operators: (\d+) of the (\d+)", done.stdout).groups())
    assert reached > 0.75 * lowered > 0, done.stdout
