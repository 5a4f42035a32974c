"""`balun export`: a problem file's model, in eval mode, as a saved model."""

import argparse
from typing import Any

import torch

import balun
from balun.tools.errors import UsageError, one_line
from balun.tools.instance import build
from balun.tools.problems import find_problems


def export_problem(options: argparse.Namespace) -> int:
    problems = find_problems([options.file])
    if len(problems) > 1:
        raise UsageError(f"{options.file} holds {len(problems)} problems; name one")
    try:
        model, inputs = build(problems[0].load(), "cpu", getattr(torch, options.dtype))
        if "weights" in options:
            model.load_state_dict(torch.load(options.weights, "cpu", weights_only=True))
        axes: dict[Any, Any] = {}
        for name, axis, size, most in options.axis:
            chosen = axes.setdefault(name, {}) if name else axes
            chosen[axis] = torch.export.Dim(size, min=1, max=most)
        targets = {"target": options.target, "threads": options.threads}
        balun.export(model.eval(), inputs, options.output, axes=axes, **targets)
    except balun.Error as error:
        raise UsageError(str(error)) from error
    except Exception as error:  # The file is the user's own code.
        raise UsageError(f"{options.file}: {one_line(error)}") from error
    size = sum(file.stat().st_size for file in options.output.rglob("*") if file.is_file())
    print(f"Wrote {options.output} ({size / 1e6:.1f} MB)")
    return 0
