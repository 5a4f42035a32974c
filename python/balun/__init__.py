"""Balun, a tensor compiler: ``torch.compile(model, backend="balun")``."""

from typing import Any

from balun.recording import Fallback, Recording, Segment, record

__version__ = "0.1.0"
__all__ = ["Fallback", "Recording", "Segment", "allow_rnn", "explain", "record"]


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
