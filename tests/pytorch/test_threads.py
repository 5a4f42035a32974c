"""CPU kernels run on PyTorch's OpenMP threads, whichever library loads first."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, re, {first}, torch

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(1)
x = torch.rand(1 << 20)
compiled = torch.compile(torch.exp, backend="balun", options={{"strict": True}})
compiled(x)
torch.set_num_threads(2)
idle = threads()
compiled(x)
shared = threads()
x.exp()
assert (shared, threads()) == (idle + 1, idle + 1), (idle, shared, threads())
runtimes = set(re.findall(r"\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read()))
assert len(runtimes) == 1, runtimes
"""


@pytest.mark.parametrize("first", ["torch", "balun._core"])
def test_one_openmp_runtime(first):
    subprocess.run([sys.executable, "-c", PROGRAM.format(first=first)], check=True)


IN_A_SUITE = """
import sys
from balun.tools import settings, suite

context = suite.process_context([None] * suite.LONG_SUITE, settings.Settings(device="cpu"))
process = context.Process(target=exec, args=(sys.argv[1], {}))
process.start()
process.join()
sys.exit(process.exitcode)
"""


def test_a_long_suite_is_measured_on_the_same_threads():
    subprocess.run([sys.executable, "-c", IN_A_SUITE, PROGRAM.format(first="torch")], check=True)
