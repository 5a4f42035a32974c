"""What this machine is, and the most that it can do."""

import os
import platform
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

import balun
from balun.tools import timing
from balun.tools.errors import UsageError

# What PyTorch itself takes, and a margin for the rest of the system.
RESERVED_BYTES = 1e9
TUNING_VARIABLES = ("THP_MEM_ALLOC_ENABLE", "OMP_NUM_THREADS", "BALUN_POOL")


def choose_device(asked: str) -> str:
    if asked != "cpu" and torch.cuda.is_available():
        return "cuda"
    if asked == "cuda":
        raise UsageError("PyTorch finds no CUDA device; `balun doctor` says why")
    return "cpu"


def field_of(path: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.MULTILINE)
    return found[1] if found else ""


def bytes_of(path: str, name: str) -> int:
    return 1024 * int(field_of(path, name).split()[0])


def usable_memory(device: str) -> float:
    if device == "cuda":
        return torch.cuda.mem_get_info()[1] - RESERVED_BYTES
    available = bytes_of("/proc/meminfo", "MemAvailable")
    with suppress(OSError, ValueError):  # A container's limit, if there is one.
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(available - RESERVED_BYTES, available / 2)


def with_peak_memory(device: str, call: Callable[[], Any]) -> tuple[Any, int | None]:
    """A call's result, and how far it raised memory use above what it was before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), torch.cuda.max_memory_allocated() - before
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        return call(), None
    before = bytes_of("/proc/self/status", "VmRSS")
    return call(), max(0, bytes_of("/proc/self/status", "VmHWM") - before)


def first_line_of(*command: str) -> str:
    """What a program says of itself, or "" if it does not run."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, timeout=20).partition("\n")[0].strip()
    return ""


def c_compiler() -> str:
    command = os.environ.get("CC", "").strip() or "cc"
    return first_line_of(*([command] if os.path.isfile(command) else command.split()), "--version")


def cuda_driver() -> str:
    return first_line_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def set_tf32(choice: str) -> None:
    if choice != "default":
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = choice == "on"


def precision(device: str) -> dict[str, str]:
    backends: Any = torch.backends
    conv, matmul = (backends.cudnn, backends.cuda) if device == "cuda" else [backends.mkldnn] * 2
    switches = {"conv": conv.conv.fp32_precision, "matmul": matmul.matmul.fp32_precision}
    return {operator: "ieee" if value == "none" else value for operator, value in switches.items()}


def describe(device: str) -> dict[str, Any]:
    """Hardware and software, with nothing that names the host or its user."""
    facts: dict[str, Any] = {
        "device": device,
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "balun": balun.__version__,
        "variables": {name: os.environ[name] for name in TUNING_VARIABLES if name in os.environ},
    }
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        return facts | {
            "vendor": "nvidia",
            "product": gpu.name,
            "architecture": f"sm_{gpu.major}{gpu.minor}",
            "memory_bytes": gpu.total_memory,
            "driver": cuda_driver(),
            "cuda": torch.version.cuda,
            "cudnn": str(torch.backends.cudnn.version()),
        }
    vendor = field_of("/proc/cpuinfo", "vendor_id")
    return facts | {
        "vendor": re.sub("^Authentic|^Genuine", "", vendor) or "unknown",
        "product": field_of("/proc/cpuinfo", "model name") or platform.machine(),
        "architecture": f"{platform.machine()}_{torch.backends.cpu.get_cpu_capability()}".lower(),
        "memory_bytes": bytes_of("/proc/meminfo", "MemTotal"),
        "threads": torch.get_num_threads(),
        "compiler": c_compiler(),
    }


def measure_ceilings(device: str, dtype: str) -> dict[str, float]:
    """The best rates that PyTorch's own routines reach, in bytes and FLOPs per second."""
    on_gpu = device == "cuda"

    def rate(work: int, call: Callable[[], Any]) -> float:
        call()
        return work / min(timing.time_once(device, call) for _ in range(8))

    def product_rate(name: str, tf32: bool = False) -> float:
        size = 8192 if on_gpu else 1536 if name == "float32" else 512
        a, b, out = torch.randn(3, size, size, device=device, dtype=getattr(torch, name))
        before = torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = tf32
        try:
            return rate(2 * size**3, partial(torch.mm, a, b, out=out))
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before

    source, target = torch.ones(2, 1 << (29 if on_gpu else 26), device=device)
    ceilings = {
        "copy": rate(2 * source.nbytes, partial(target.copy_, source)),
        "fill": rate(target.nbytes, partial(target.fill_, 2)),
        "read": rate(source.nbytes, source.sum),
    }
    for name in {"float32", dtype, "bfloat16" if on_gpu else dtype}:
        ceilings[name] = product_rate(name)
    if on_gpu:
        ceilings["tf32"] = product_rate("float32", tf32=True)
    else:  # MKL's product is well short of the peak on some processors; oneDNN is not.
        image = torch.rand(8, 64, 64, 128).permute(0, 3, 1, 2)
        convolve = partial(torch.conv2d, image, torch.rand(128, 128, 5, 5))
        flops = 2 * 8 * 60 * 60 * 128 * 128 * 25
        ceilings["float32"] = max(ceilings["float32"], rate(flops, convolve))
    return ceilings
