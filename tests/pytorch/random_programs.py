"""Seeded random programs, each compared with eager, and shrunk to a few lines if it differs.

    python tests/pytorch/random_programs.py --seeds 0:1000

A program is Python source. It grows one line at a time, and keeps a line if eager can run it. Each
is compiled in one of several ways: for fixed sizes, for varying ones, frozen, or with gradients.
"""

import argparse
import math
import random
import sys
import warnings
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import balun
from balun.tools.correctness import assert_right

MOST_ELEMENTS = 3_000_000
SPECIAL_VALUES = [math.inf, -math.inf, math.nan, -0.0, 1e15]  # Its square stays finite.


@dataclass(frozen=True)
class Program:
    seed: int
    shape: tuple  # Of the one input, v0.
    layout: str  # An expression in x.
    dtype: torch.dtype
    special: float | None
    mode: str
    weights: tuple = ()  # Shapes.
    lines: tuple = ()  # Line i defines v{i + 1}.
    outputs: tuple = ()

    def source(self):
        body = [f"    v{i + 1} = {line}" for i, line in enumerate(self.lines) if line]
        results = "".join(f"v{i}, " for i in self.outputs)
        return "\n".join(["def forward(v0, w):", *body, f"    return ({results})"])

    def weight(self, index):
        shape = self.weights[index]
        values = torch.randn(shape, generator=torch.Generator().manual_seed(self.seed + index))
        return (values / math.sqrt(math.prod(shape[1:]))).to(self.dtype)

    def input(self, growth=(0, 0)):
        shape = [self.shape[0] + growth[0], *self.shape[1:]]
        shape[-2] += growth[1] * (len(shape) > 2)
        draw = torch.Generator().manual_seed(self.seed)
        x = torch.randn(shape, generator=draw).to(self.dtype)
        if self.special is not None:
            x.view(-1)[torch.randint(x.numel(), (), generator=draw)] = self.special
        return eval(self.layout, {"x": x, "torch": torch})

    def model(self):
        names = {"torch": torch, "F": F}
        exec(self.source(), names)
        return Model(names["forward"], [self.weight(i) for i in range(len(self.weights))])


class Model(torch.nn.Module):
    def __init__(self, function, weights):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(weights)

    def forward(self, x):
        return self.function(x, list(self.weights))


class Writer:
    """Each `op_` method spells one operator on a value, from its name and its tensor."""

    def __init__(self, draw, program):
        self.draw, self.pick, self.program = draw, draw.choice, program
        self.values = [program.input()]
        self.new_weights = []

    def size(self):
        return self.pick([1, 2, 3, 5, 8, 16, 17, 24, 32, 33, 48, 64, 96, 130])

    def axis(self, x):
        return self.draw.randrange(x.dim())

    def weight(self, *shape):
        self.new_weights.append(shape)
        return f"w[{len(self.program.weights) + len(self.new_weights) - 1}]"

    def maybe_weight(self, *shape):
        return self.weight(*shape) if self.draw.random() < 0.6 else "None"

    def other(self, x):
        return f"v{self.pick([i for i, y in enumerate(self.values) if y.shape == x.shape])}"

    def several(self, count, choices):
        same = self.draw.random() < 0.6
        return (self.pick(choices),) * count if same else tuple(self.draw.choices(choices, k=count))

    def op_pointwise(self, v, x):
        name = self.pick(["F.relu", "F.gelu", "F.silu", "torch.tanh", "F.hardswish", "F.mish"])
        return self.pick([f"{name}({v})", f"{v} * 0.5 + 1", f"{v}.clamp(-1, 2)", f"{v} / 3"])

    def op_binary(self, v, x):
        shape = [size if self.draw.random() < 0.4 else 1 for size in x.shape[1:]]
        y = self.other(x) if self.draw.random() < 0.6 else self.weight(1, *shape)
        return self.pick([f"{v} + {y}", f"{v} * {y}", f"torch.maximum({v}, {y})", f"{v} - {y}"])

    def op_view(self, v, x):
        a, b = self.axis(x), self.axis(x)
        cut = ":, " * a + self.pick(["1:", ":-1", "::2", "1::3"])
        views = [f"{v}.transpose({a}, {b})", f"{v}[{cut}]", f"{v}.flip({a})", f"{v}.roll(2, {a})"]
        views += [f"{v}.flatten({min(a, b)}, {max(a, b)})", f"{v}.unflatten({a}, (2, -1))"]
        return self.pick([*views, f"F.pad({v}, (1, 2), value=0.5)", f"{v}.unsqueeze({a})"])

    def op_concat(self, v, x):
        return f"torch.cat([{v}, {self.other(x)}{self.pick(['', f', {v}'])}], {self.axis(x)})"

    def op_reduce(self, v, x):
        axes = sorted({self.axis(x) for _ in range(self.pick([1, 1, 2]))})
        name = self.pick(["sum", "mean", "amax", "amin", "logsumexp", "var"])
        return f"{v}.{name}({axes}, keepdim={self.draw.random() < 0.6})"

    def op_row(self, v, x):
        return f"{v}.{self.pick(['softmax', 'log_softmax', 'cumsum'])}({self.axis(x)})"

    def op_norm(self, v, x):
        channels, scale = x.shape[1], self.weight(x.shape[1])
        return self.pick(
            [
                f"F.layer_norm({v}, {v}.shape[-1:])",
                f"F.group_norm({v}, {math.gcd(channels, self.pick([1, 4, 8]))}, {scale})",
                f"F.batch_norm({v}, None, None, {scale}, training=True)",
                f"F.batch_norm({v}, {scale}.detach(), {scale}.detach().abs() + 1, {scale})",
            ]
        )

    def op_linear(self, v, x):
        n, k = self.size(), x.shape[-1]
        if self.draw.random() < 0.5:
            return f"F.linear({v}, {self.weight(n, k)}, {self.maybe_weight(n)})"
        return self.pick([f"{v} @ {self.weight(k, n)}", f"{v} @ {self.other(x)}.mT / {k}"])

    def op_convolution(self, v, x):
        rank, channels = x.dim() - 2, x.shape[1]
        groups = self.pick([1, 1, 1, 1, channels, math.gcd(channels, 4)])
        filters = groups * (self.size() if groups <= 4 else self.pick([1, 1, 2]))
        taps, stride = (
            self.several(rank, [1, 2, 3, 3, 3, 4, 5, 7]),
            self.several(rank, [1, 1, 2, 3]),
        )
        rest = f"{self.maybe_weight(filters)}, {stride}, {self.several(rank, [0, 1, 1, 2])}"
        rest += f", dilation={self.several(rank, [1, 1, 1, 1, 2])}, groups={groups}"
        if self.draw.random() < 0.7:
            return f"F.conv{rank}d({v}, {self.weight(filters, channels // groups, *taps)}, {rest})"
        weight = self.weight(channels, filters // groups, *taps)
        extra = tuple(self.draw.randrange(step) for step in stride)
        return f"F.conv_transpose{rank}d({v}, {weight}, {rest}, output_padding={extra})"

    op_another_convolution = op_convolution

    def op_pool(self, v, x):
        rank = x.dim() - 2
        if self.draw.random() < 0.2:
            return f"F.adaptive_avg_pool{rank}d({v}, {self.several(rank, [1, 2, 3])})"
        window = f"{self.several(rank, [2, 3, 4])}, {self.several(rank, [1, 2, 2, 3])}"
        rest = f"{self.pick([0, 0, 1])}, ceil_mode={self.draw.random() < 0.3}"
        return f"F.{self.pick(['max', 'avg'])}_pool{rank}d({v}, {window}, {rest})"

    def op_attention(self, v, x):
        k, values = self.other(x), self.other(x)
        future = f"torch.ones({v}.shape[-2], {v}.shape[-2], dtype=torch.bool).triu(1)"
        scores = f"({v} @ {k}.mT * 0.1)"
        return self.pick(
            [
                f"F.scaled_dot_product_attention({v}, {k}, {values})",
                f"F.scaled_dot_product_attention({v}, {k}, {values}, is_causal=True)",
                f"F.scaled_dot_product_attention({v}[..., -1:, :], {k}, {values})",
                f"{scores}.softmax(-1) @ {values}",
                f"{scores}.masked_fill({future}, -torch.inf).softmax(-1) @ {values}",
            ]
        )

    def try_a_line(self):
        operator = getattr(self, self.pick([name for name in dir(self) if name.startswith("op_")]))
        index = len(self.values) - 1
        index = self.draw.randint(0, index) if self.draw.random() < 0.2 else index
        self.new_weights = []
        try:
            line = operator(f"v{index}", self.values[index])
            program = replace(
                self.program,
                weights=(*self.program.weights, *self.new_weights),
                lines=(*self.program.lines, line),
            )
            if any(math.prod(shape) > MOST_ELEMENTS for shape in self.new_weights):
                return
            weights = [program.weight(i) for i in range(len(program.weights))]
            for device in ("meta", "cpu"):  # The size is known before the work is done.
                names = {f"v{i}": value.to(device) for i, value in enumerate(self.values)}
                with torch.device(device):
                    w = [weight.to(device) for weight in weights]
                    value = eval(line, {"torch": torch, "F": F, "w": w, **names})
                if not 1 < value.numel() <= MOST_ELEMENTS or value.dim() > 6:
                    return
        except Exception:  # Eager refuses it, or it is no operator at this rank.
            return
        self.program = program
        self.values.append(value)


def random_program(seed):
    draw = random.Random(seed)
    spatial = draw.choice([0, 1, 1, 2, 2, 2, 2, 3])
    longest = draw.choice([[1], [40, 300], [12, 40, 90], [8, 20]][spatial])
    shape = [draw.choice([1, 2, 3, 4, 9]), draw.choice([1, 3, 4, 8, 16, 24, 32, 33, 64, 96])]
    shape += [draw.randint(2, longest) for _ in range(spatial)]
    layouts = ["x", "x", "x", "x.movedim(1, -1).contiguous().movedim(-1, 1)"]
    program = Program(
        seed,
        tuple(shape),
        draw.choice([*layouts, "x.mT.contiguous().mT", "torch.stack([x, x], -1)[..., 1]"]),
        draw.choice([torch.float32] * 8 + [torch.bfloat16, torch.float64]),
        draw.choice(SPECIAL_VALUES) if draw.random() < 0.2 else None,
        draw.choice(["fixed", "fixed", "varying", "frozen", "frozen and varying", "gradients"]),
    )
    writer, length = Writer(draw, program), draw.randint(1, 6)
    for _ in range(10 * length):
        if len(writer.program.lines) < length:
            writer.try_a_line()
    last = len(writer.program.lines)
    outputs = {last, draw.randint(0, last) if draw.random() < 0.3 else last}
    return replace(writer.program, outputs=tuple(sorted(outputs)))


class WithGradients(torch.nn.Module):
    def __init__(self, model, compile_forward=lambda forward: forward):
        super().__init__()
        self.model, self.compile_forward = model, compile_forward

    @torch.enable_grad()
    def forward(self, x):
        x = x.detach().requires_grad_()
        weights = list(self.model.requires_grad_().parameters())
        loss = sum(y.sin().sum() for y in self.compile_forward(self.model)(x))
        found = torch.autograd.grad(loss, [x, *weights], allow_unused=True)
        # As one tensor, since some are zero but for rounding.
        return torch.cat([gradient.flatten() for gradient in found if gradient is not None])


def complaint(program, **options):
    """How Balun differs from eager, or None."""
    torch.compiler.reset()
    model, varying = program.model(), "varying" in program.mode
    options["freeze"] = "frozen" in program.mode

    def compiled(forward):
        return torch.compile(forward, backend="balun", dynamic=varying, options=options)

    ours = compiled(model)
    if program.mode == "gradients":
        model, ours = WithGradients(model), WithGradients(model, compiled)
    for growth in [(0, 0), (1, 4), (3, 18)][: 3 if varying else 1]:
        x = program.input(growth)
        try:
            with torch.no_grad():
                model(x)
        except (RuntimeError, ValueError, LookupError):
            continue
        try:
            assert_right(model, ours, x)
        except Exception as error:
            return f"{type(error).__name__} at {list(x.shape)}: {str(error)[:300]}"
    return None


def simpler_programs(program):
    for output in range(1, max(program.outputs) + 1):
        if program.outputs != (output,):
            yield replace(program, lines=program.lines[:output], outputs=(output,))
    for i, line in enumerate(program.lines):
        if line != f"v{i}":
            yield replace(program, lines=(*program.lines[:i], f"v{i}", *program.lines[i + 1 :]))
    for field, plain in [("mode", "fixed"), ("special", None), ("layout", "x")]:
        if getattr(program, field) != plain:
            yield replace(program, **{field: plain})


def shrunk(program):
    simpler = next(filter(complaint, simpler_programs(program)), None)
    return shrunk(simpler) if simpler else program


def report(program):
    facts = {k: v for k, v in vars(program).items() if k not in ("lines", "outputs")}
    interpreted = complaint(program, reference=True) or "right"
    return f"{complaint(program)}\nthe interpreter: {interpreted}\n{facts}\n{program.source()}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:100", metavar="FIRST:END")
    first, end = map(int, parser.parse_args().seeds.split(":"))
    warnings.simplefilter("ignore")
    failures = fallbacks = 0
    for seed in range(first, end):
        program = random_program(seed)
        with balun.record() as recording:
            failed = complaint(program)
        fallbacks += bool(recording.fallbacks)
        for fallback in recording.fallbacks[:1]:
            print(f"seed {seed}: {fallback.operator} ran in PyTorch: {fallback.reason}", flush=True)
        if seed % 50 == 49:
            print(f"up to seed {seed}", flush=True)
        if failed:
            failures += 1
            print(f"seed {seed}: {report(shrunk(program))}", flush=True)
    print(f"{end - first} programs: {failures} differ, and {fallbacks} ran partly in PyTorch")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
