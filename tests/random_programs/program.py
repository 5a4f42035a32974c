"""A random program: lines of Python, the tensors that they read, and how to compile them.

Its repr is all that it takes to run it again.
"""

import math
import re
from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F

# How closely a value must follow eager's. A line that jumps, as floor or argmax does, may only
# read values that rounding cannot move across the jump.
ROUNDED, EQUAL, SAME_BITS = range(3)  # EQUAL lets zeros differ in sign.

LAYOUTS = {
    "rows": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda x: x.mT.contiguous().mT,
    "reversed axes": lambda x: reverse_axes(reverse_axes(x).contiguous()),
    "every other": lambda x: torch.stack([x, x], -1)[..., 1],
    "padded rows": lambda x: F.pad(x, (1, 2))[..., 1:-2],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "broadcast": lambda x: x[:1].clone().expand_as(x),
}
VALUES = {
    "normal": lambda x: x,
    "ties": lambda x: (x * 1.5).round(),  # With zeros of both signs.
    "positive": lambda x: x.abs() + 0.1,
    "offset": lambda x: x + 30,
    "wide": lambda x: x * 30,
    "weights": lambda x: x / math.sqrt(math.prod(x.shape[1:])),
}


def reverse_axes(x):
    return x.permute(*reversed(range(x.dim())))


def name_of(line):
    return line.splitlines()[-1].split()[0]


def names_in(source):
    return set(re.findall(r"\b[vwx]\d+\b", source))


class Terse:
    def __repr__(self):
        given = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in given)
        return f"{type(self).__name__}({arguments})"


@dataclass(frozen=True, repr=False)
class Input(Terse):
    """Named x… it is an argument, and named w… a parameter."""

    name: str
    shape: tuple
    dtype: torch.dtype = torch.float32
    values: str | range = "normal"  # A key of VALUES, or the range of an index.
    layout: str = "rows"
    specials: tuple = ()  # Each is put in a random place.

    def tensor(self, seed, sizes):
        shape = self.shape if self.name[0] == "w" else [sizes.get(n, n) for n in self.shape]
        draw = torch.Generator().manual_seed(seed * 1000 + int(self.name[1:]))
        if isinstance(self.values, range):
            x = torch.randint(self.values.start, self.values.stop, shape, generator=draw)
        else:
            x = VALUES[self.values](torch.randn(shape, generator=draw, dtype=torch.float64))
        for special in self.specials if x.numel() else ():
            x.view(-1)[torch.randint(x.numel(), (), generator=draw)] = float(special)
        x = x.to(self.dtype)
        return LAYOUTS[self.layout](x) if x.dim() > 1 else x


@dataclass(frozen=True, repr=False)
class Program(Terse):
    inputs: tuple
    lines: tuple  # Statements, each of which defines one v….
    outputs: dict  # From names to how closely each must follow eager.
    seed: int = 0
    sizes: tuple = ()  # For each further call, what the arguments' sizes become: {3: 7}.
    freeze: bool = False
    gradients: bool = False
    threads: int = 2
    cpu: str = ""  # BALUN_CPU_TARGET
    gpu: int = 90  # Its compute capability.
    tf32: bool = False

    def arguments(self, sizes):
        return [x.tensor(self.seed, sizes) for x in self.inputs if x.name[0] == "x"]

    def source(self):
        names = [x.name for x in self.inputs]
        body = [f"{name} = self.{name}" for name in names if name[0] == "w"]
        body += "\n".join(self.lines).splitlines()
        body += [f"return ({''.join(f'{name}, ' for name in self.outputs)})"]
        arguments = ", ".join(name for name in names if name[0] == "x")
        return "\n    ".join([f"def forward(self, {arguments}):", *body])

    def model(self):
        scope = {"torch": torch, "F": F}
        exec(self.source(), scope)
        model = type("Model", (torch.nn.Module,), {"forward": scope["forward"]})()
        for x in self.inputs:
            if x.name[0] == "w":
                setattr(model, x.name, torch.nn.Parameter(x.tensor(self.seed, {}), False))
        return model
