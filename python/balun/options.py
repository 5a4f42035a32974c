"""What ``torch.compile``'s ``mode`` and ``options`` ask of Balun."""

from dataclasses import dataclass, fields
from typing import Any

from balun._core import Unsupported
from balun.recording import Fallback

# Accepted so that switching from Inductor takes one word. They change nothing.
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    strict: bool = False  # Raise instead of falling back to PyTorch.
    freeze: bool = False  # Prepare parameters and buffers once, in graphs without gradients.
    reference: bool = False  # Interpret CPU graphs slowly, with no rewrites or kernels.

    @classmethod
    def parse(cls, mode: str | None, options: dict[str, Any]) -> "Options":
        if mode is not None and mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}: use one of {', '.join(MODES)}")
        known = [field.name for field in fields(cls)]
        for name, value in options.items():
            if name not in known:
                raise ValueError(f"unknown option {name!r}: Balun has {', '.join(known)}")
            if not isinstance(value, bool):
                raise ValueError(f"the option {name!r} must be True or False, not {value!r}")
        return cls(**options)

    def allow(self, fallback: Fallback) -> Fallback:
        if self.strict:
            raise Unsupported(
                f"Balun cannot compile {fallback.operator}: {fallback.reason}. "
                'Without options={"strict": True} it would run in PyTorch.'
            )
        return fallback
