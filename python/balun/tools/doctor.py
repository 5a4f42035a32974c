"""`balun doctor`: what is installed, whether it works, and the remedy where it does not."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from functools import partial

import torch
from rich.console import Console

import balun
from balun.tools import machine
from balun.tools.contenders import compile_with_balun
from balun.tools.correctness import assert_right
from balun.tools.errors import UsageError, one_line
from balun.tools.suite import cache_folder
from balun.tools.tables import amount, say


def compiler() -> str:
    if not (version := machine.c_compiler()):
        name = os.environ.get("CC") or "cc"
        raise UsageError(f"`{name}` does not run; install GCC or Clang, or name one in CC")
    return version


def processor() -> str:
    facts = machine.describe("cpu")
    return f"{facts['product']}, {torch.backends.cpu.get_cpu_capability()}"


def threads() -> str:
    used, cores = torch.get_num_threads(), len(os.sched_getaffinity(0))
    if used > cores:
        raise UsageError(f"{used} threads share {cores} cores; set OMP_NUM_THREADS={cores}")
    return f"{used} on {cores} cores; OMP_NUM_THREADS changes it"


def cache() -> str:
    folder = cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}; point BALUN_CACHE_DIR elsewhere") from error
    return f"{folder}, {amount(sum(file.lstat().st_size for file in folder.rglob('*')))}"


def driver() -> str:
    version = machine.cuda_driver()
    if torch.cuda.is_available():
        return f"{version}, {torch.cuda.get_device_name()}"
    if not version:
        return "none, so only the CPU is used"
    if not torch.version.cuda:
        raise UsageError(f"{version}, but this PyTorch is for CPU only; install a CUDA build")
    raise UsageError(
        f"{version}, but PyTorch sees no GPU; check CUDA_VISIBLE_DEVICES, "
        f"and that the driver supports CUDA {torch.version.cuda}"
    )


def nvrtc() -> str:
    if not torch.version.cuda:
        return "not needed by a PyTorch without CUDA"
    series = torch.version.cuda.split(".")[0]
    try:
        library = ctypes.CDLL(f"libnvrtc.so.{series}")
    except OSError as error:
        raise UsageError(f"{error}; run `pip install 'nvidia-cuda-nvrtc=={series}.*'`") from error
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def self_test(device: str) -> str:
    def program(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a @ b).tanh().cumsum(1).softmax(0)

    inputs = torch.randn(67, 45, device=device), torch.randn(45, 131, device=device)
    assert_right(program, compile_with_balun(program, strict=True, freeze=False), *inputs)
    return "a product, a scan and a softmax compile and are right"


def doctor(console: Console) -> int:
    probes: dict[str, Callable[[], str]] = {
        "versions": lambda: f"Balun {balun.__version__}, PyTorch {torch.__version__}",
        "compiler": compiler,
        "processor": processor,
        "threads": threads,
        "cache": cache,
        "driver": driver,
        "NVRTC": nvrtc,
    }
    for device in dict.fromkeys(["cpu", machine.choose_device("auto")]):
        probes[f"{device} self-test"] = partial(self_test, device)
    failures = 0
    for name, probe in probes.items():
        try:
            say(console, f"ok    {name:15} {probe()}")
        except Exception as error:
            failures += 1
            say(console, f"FAIL  {name:15} {one_line(error)}")
    return int(failures > 0)
