"""What the command line asks of each problem's process."""

from dataclasses import dataclass

INDUCTOR_MODES = ("reduce-overhead", "max-autotune")
PEERS = ("eager", "inductor", *INDUCTOR_MODES, "onnxruntime")
INPUT_KINDS = ("given", "signed", "large", "offset")

# KernelBench's protocol.
SEED = 42
CUDA_WARM_UPS = 5
CUDA_TRIALS = 100


@dataclass(frozen=True)
class Settings:
    backend: str = "balun"
    against: tuple[str, ...] = ("eager", "inductor")
    device: str = "auto"
    dtype: str = "float32"
    tf32: str = "default"
    strict: bool = False
    freeze: bool = False
    batch: int | None = None
    shrink: bool = False
    fit: bool = False
    budget: float = 2.0
    timeout: float = 900.0
    jobs: int = 1
    keep_caches: bool = False
    verbose: bool = False
    inputs: tuple[str, ...] = INPUT_KINDS
    ir: bool = False
    source: bool = False
    time: bool = False
