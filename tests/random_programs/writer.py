"""Grows a program one line at a time, keeping each line that eager can run."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from program import LAYOUTS, ROUNDED, SAME_BITS, Input, names_in

SIZES = [1, 2, 2, 3, 3, 4, 5, 7, 8, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 96, 130]
SPECIALS = ["inf", "inf", "-inf", "-inf", "nan", "-0.0", "0.0", "1e15", "-1e30", "1e-30", "1e-42"]


class Refused(Exception):
    """Eager cannot run the line, or its answer is not defined."""


@dataclass(frozen=True)
class Value:
    name: str
    tensor: torch.Tensor

    def __str__(self):
        return self.name

    def __getattr__(self, name):
        return getattr(self.tensor, name)


def storage_of(tensor):
    return tensor.untyped_storage()._cdata


class Writer:
    def __init__(self, draw, program, dtype, most_elements):
        self.draw, self.pick = draw, draw.choice
        self.program, self.dtype, self.most_elements = program, dtype, most_elements
        self.special = not program.gradients and self.chance(0.3)
        self.values = []
        self.kept = []  # Those that a pattern needs as outputs.
        self.scopes = [{"torch": torch, "F": F} for _ in ({}, *program.sizes)]  # One for each call.
        self.closeness = {}  # Of each storage, so that a write reaches all of its views.

    def chance(self, probability):
        return self.draw.random() < probability

    def usually(self, usual, *others):
        """What a rewrite expects, or now and then a near miss."""
        return self.pick(others) if self.chance(0.25) else usual

    def size(self, most=130):
        return self.pick([size for size in SIZES if size <= most])

    def several(self, count, choices):
        same = self.chance(0.6)
        return (self.pick(choices),) * count if same else tuple(self.draw.choices(choices, k=count))

    def axis(self, x):
        if not x.ndim:
            raise Refused
        return self.draw.randrange(x.ndim)

    def input(self, shape, kind="x", **facts):
        if math.prod(shape) > self.most_elements * 4:
            raise Refused
        usual = "weights" if kind == "w" else "normal"
        others = [] if self.program.gradients else ["ties", "ties", "positive", "offset", "wide"]
        x = Input(
            f"{kind}{len(self.program.inputs)}",
            tuple(shape),
            self.dtype,
            self.usually(usual, usual, *others),
            self.pick(list(LAYOUTS)) if self.chance(0.1 if kind == "w" else 0.4) else "rows",
        )
        if self.special and facts.get("dtype", self.dtype).is_floating_point and self.chance(0.5):
            x = replace(x, specials=tuple(self.draw.choices(SPECIALS, k=self.pick([1, 1, 2, 4]))))
        x = replace(x, **facts)
        for scope, sizes in zip(self.scopes, ({}, *self.program.sizes), strict=True):
            scope[x.name] = x.tensor(self.program.seed, sizes)
        self.program = replace(self.program, inputs=(*self.program.inputs, x))
        value = Value(x.name, self.scopes[0][x.name])
        self.values += [value] * (kind == "x")
        return value

    def like(self, x, *shape, kind="x"):
        return self.input(shape, kind, dtype=x.dtype)

    def weight(self, x, *shape):
        return self.like(x, *shape, kind="w")

    def maybe_weight(self, x, *shape):
        return self.weight(x, *shape) if self.chance(0.6) else None

    def index(self, limit, *shape):
        if not limit:
            raise Refused
        return self.input(shape, "w", dtype=torch.int64, values=range(limit))

    def peer(self, x):
        """A value of the same shape and type, which may be x itself."""
        found = [y for y in self.values if (y.shape, y.dtype) == (x.shape, x.dtype)]
        return self.pick(found) if found and self.chance(0.6) else self.like(x, *x.shape)

    def broadcast(self, x):
        shape = [size if self.chance(0.4) else 1 for size in x.shape]
        return self.weight(x, *shape[self.draw.randint(0, 1) :])

    def closeness_of(self, name):
        return self.closeness.get(storage_of(self.scopes[0][name]), SAME_BITS)

    def line(self, source, gives=ROUNDED, needs=ROUNDED):
        """Adds statements whose last line is an expression, and returns the value of that."""
        name = f"v{len(self.program.lines)}"
        *before, result = source.splitlines()
        statement = "\n".join([*before, f"{name} = {result}"])
        read = min(map(self.closeness_of, names_in(source)), default=SAME_BITS)
        if read < needs:
            raise Refused
        try:
            for scope in self.scopes:
                exec(statement, scope)
        except (RuntimeError, ValueError, LookupError, TypeError, AssertionError):
            raise Refused from None
        tensor = self.scopes[0][name]
        if tensor.numel() > self.most_elements or tensor.dim() > 6:
            raise Refused
        self.program = replace(self.program, lines=(*self.program.lines, statement))
        self.closeness[storage_of(tensor)] = min(gives, read, self.closeness_of(name))
        self.values.append(Value(name, tensor))
        return self.values[-1]

    def exact(self, source):
        return self.line(source, SAME_BITS)
