"""Balun, a tensor compiler: ``torch.compile(model, backend="balun")``."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from balun._core import Error, Invalid, OutOfRange, Unsupported
from balun.recording import Fallback, Recording, Segment, record

if TYPE_CHECKING:
    from balun.loader import Model

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Fallback",
    "Invalid",
    "OutOfRange",
    "Recording",
    "Segment",
    "Unsupported",
    "allow_rnn",
    "explain",
    "export",
    "load",
    "record",
]


def explain(model: Any, *inputs: Any, **keywords: Any) -> Any:
    """Run a model under Balun, and describe its kernels, rewrites and fallbacks."""
    from balun.tools import explain as tool  # Imports torch, which `import balun` must not.

    return tool.explain(model, *inputs, **keywords)


def allow_rnn(allowed: bool = True) -> None:
    """Have ``torch.compile`` trace nn.LSTM, nn.GRU and nn.RNN, each as one operator.

    It holds for the whole process. Otherwise Dynamo runs them in eager, and no backend sees them.
    """
    from balun import recurrent

    recurrent.allow_rnn(allowed)


def export(
    model: Any,
    example_inputs: Any,
    path: str | PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    axes: Mapping[Any, Any] | None = None,
    target: str | Sequence[str] = (),
    threads: int | Sequence[int] = (),
) -> None:
    """Write a model as a folder that runs without PyTorch or a compiler (docs/deployment.md).

    ``example_inputs`` is a tensor, a sequence of arguments or a mapping of keyword arguments.
    ``axes={0: "batch"}`` lets that axis of each input vary, and ``{"x": {0: "batch"}}`` of one.
    ``target`` and ``threads`` say which processors, and thread counts, to ship kernels for.
    """
    from balun import exporter

    targets = [target] if isinstance(target, str) else target
    counts = [threads] if isinstance(threads, int) else threads
    exporter.export(model, example_inputs, path, kwargs or {}, axes or {}, targets, counts)


def load(path: str | PathLike[str], device: str = "cpu", *, recompile: bool = False) -> "Model":
    """Open an exported model. Its folder holds native code, which ``recompile`` leaves unused."""
    from balun.loader import Model

    return Model(path, device, recompile)
