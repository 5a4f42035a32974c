"""The C extension, built from python/extension."""

from collections.abc import Callable
from typing import Any

class Error(RuntimeError): ...
class Invalid(Error): ...
class Unsupported(Error): ...
class OutOfRange(Error, IndexError): ...

def infer(text: str, device: str, sizes: dict[str, int], /) -> list[tuple[str, tuple[int, ...]]]:
    """Check a program, and return each output's element type and shape."""

def session() -> object:
    """What compiles share: kernels, and what is prepared from frozen inputs."""

def compile(
    text: str,
    device: str,
    sizes: dict[str, int],
    inputs: list[tuple[tuple[int, ...], int]],
    outputs: list[tuple[tuple[int, ...], int]],
    *,
    device_index: int = 0,
    tf32_matmul: bool = False,
    tf32_convolution: bool = False,
    sources: bool = False,
    session: object = ...,
    frozen: list[int] | None = None,
) -> tuple[object, int, str]:
    """Compile for (strides, alignment) pairs: the executable, workspace bytes and JSON report.

    ``frozen`` has the address of each input that will not change while the session lasts, or 0.
    """

def use_tensor_type(tensor_type: type, /) -> None:
    """Name the class whose DLPack interface the functions below use, and share its threads."""

def dispatcher(
    cache: dict[bytes, Any],
    prepare: Callable[[bytes, int, tuple[Any, ...]], Any],
    switches: Callable[[], int] | None,
    recordings: list[Any],
    frozen: bytes,
    /,
) -> Callable[..., Any]:
    """A function that runs the cached specialisation for its arguments and the switches.

    It asks ``prepare`` for one on a miss, and whenever there are recordings. ``frozen`` has
    a byte for each argument, which is set if its address and version are part of the key.
    """

def run_kernel(
    specialisation: Any, kernel: int, read: list[Any], written: list[Any], /
) -> None: ...
def conflict(values: tuple[Any, ...], roles: str, /) -> bool:
    """Whether a tensor with the role "w" overlaps one with "w" or "r". "-" skips a value."""

def advise_huge_pages(address: int, size: int, /) -> None: ...
def advise_reclaimable(address: int, size: int, /) -> None: ...
def save(
    text: str,
    folder: bytes,
    weights: list[tuple[str, int, int]],
    sizes: list[tuple[str, int, int]],
    targets: list[str],
    threads: list[int],
    output_names: list[str],
    tf32_matmul: bool,
    tf32_convolution: bool,
    metadata: str,
    /,
) -> None:
    """balun_model_save. A weight is a name, an address and a length."""

def load(
    folder: bytes, cuda: bool, device_index: int, recompile: bool, /
) -> tuple[object, list[Any], list[Any], list[tuple[str, int, int | None]], str, str]:
    """The model, and its signature: inputs, outputs, sizes, metadata and kernels."""

def run_model(
    model: object, inputs: list[Any], outputs: list[Any] | None, stream: int, /
) -> list[tuple[str, tuple[int, ...]]]:
    """Returns the outputs' types. Without outputs it only prepares."""

def borrow(capsule: object, /) -> tuple[int, int, int, tuple[int, ...], tuple[int, ...] | None]:
    """A DLPack tensor's address, type code, element size, shape and strides."""
