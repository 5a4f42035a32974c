"""Each function here writes one operator of some family, on the value `x`."""

import math

import torch
from program import EQUAL, ROUNDED, SAME_BITS
from writer import Refused, storage_of

FLOATS = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
ACTIVATIONS = ["F.relu", "F.gelu", "F.silu", "torch.tanh", "torch.sigmoid", "F.hardswish", "F.mish"]
ACTIVATIONS += ["F.softplus", "F.elu", "F.leaky_relu", "F.hardsigmoid", "F.logsigmoid"]
ACTIVATIONS += ["F.softsign", "F.selu", "torch.erf", "torch.atan", "torch.square"]


def at(axis, index):
    return f"[{':, ' * axis}{index}]"


def some_slice(w):
    return w.pick(["1:", ":-1", "::2", "1::3", "1:-1", "-2:", ":1", "2:7", "0", "-1"])


def activation(w, x):
    return w.line(f"{w.pick(ACTIVATIONS)}({x})")


def elementary(w, x):
    forms = ["{}.clamp(max=9).exp()", "({}.abs() + 1).log()", "{}.abs().log1p()", "{} / 3"]
    forms += ["({}.abs() + 0.5).rsqrt()", "{}.clamp(-9, 9).sin()", "{}.clamp(-9, 9).cos()"]
    forms += ["({}.abs() + 1) ** 1.5", "{} ** 3", "{}.clamp(max=9).expm1()"]
    return w.line(w.pick(forms).format(x))


def arithmetic(w, x):
    y = w.pick([w.peer, w.peer, w.broadcast, lambda _: w.pick([2, -3, 0.5, 0.75])])(x)
    return w.exact(w.pick([f"{x} + {y}", f"{x} - {y}", f"{y} - {x}", f"{x} * {y}", f"-{x}"]))


def choice(w, x):
    y = w.pick([w.peer, w.broadcast])(x)
    forms = [f"torch.maximum({x}, {y})", f"torch.minimum({y}, {x})", f"{x}.fmax({y})"]
    return w.line(w.pick([*forms, f"{x}.clamp(-1, 2)", f"{x}.relu()", f"{x}.abs()"]), EQUAL)


def jump(w, x):
    if w.chance(0.2):
        return w.line(f"1 / {x}", needs=SAME_BITS)
    y = w.peer(x)
    test = f"{x} {w.pick(['<', '<=', '==', '!=', '>'])} {w.pick([y, 0, 0.5])}"
    forms = [test, f"torch.where({test}, {y}, {x})", f"{x}.masked_fill({test}, 2)", f"{x}.sign()"]
    forms += [f"{x}.floor()", f"{x}.round()", f"{x}.isnan()", f"{x}.nan_to_num(1, 2, -3)"]
    return w.line(w.pick(forms), EQUAL, needs=EQUAL)


def integer(w, x):
    if x.dtype not in INTEGERS:
        raise Refused
    y = w.pick([w.peer(x), 3, 5])
    forms = [f"{x} // 3", f"{x} % -5", f"{x} & {y}", f"{x} ^ {y}", f"{x} << 2", f"{x} >> 1"]
    return w.exact(w.pick([*forms, f"~{x}", f"{x}.fmod(4)", f"{x} * 37 * {y}"]))


def cast(w, x):
    if w.chance(0.6):  # Spelled so that a float64 run stays in float64.
        other = w.input((), "w", dtype=w.pick(FLOATS))
        return w.line(f"{x}.type_as({other})", SAME_BITS, needs=EQUAL)
    dtype = w.pick([*INTEGERS, torch.bool])
    in_range = f".nan_to_num().clamp({-99 * dtype.is_signed}, 99)" * x.is_floating_point()
    return w.line(f"{x}{in_range}.to({dtype})", SAME_BITS, needs=EQUAL)


def view(w, x):
    a, b = w.axis(x), w.axis(x)
    order = w.draw.sample(range(x.ndim), x.ndim)
    forms = [f".transpose({a}, {b})", f".permute({order})", f".flip({a})", f".unsqueeze({a})"]
    forms += [at(a, some_slice(w)), at(b, some_slice(w)), f".chunk(3, {a})[-1]"]
    forms += [f".flatten({min(a, b)}, {max(a, b)})", f".unflatten({a}, ({w.pick([2, 3])}, -1))"]
    forms += [f".reshape({w.pick([2, 3, 4])}, -1)", f".diagonal({w.pick([0, 1, -1])}, {a}, {b})"]
    forms += [f".unfold({a}, {w.pick([1, 2, 3])}, {w.pick([1, 2, 3])})", ".contiguous()"]
    forms += [f".unsqueeze({a}).expand({[3 if i == a else -1 for i in range(x.ndim + 1)]})"]
    return w.exact(f"{x}{w.pick(forms)}")


def rearrangement(w, x):
    a = w.axis(x)
    margins = tuple(w.pick([0, 1, 1, 2, 3, -1]) for _ in range(2 * w.pick([1, 1, 2])))
    mode = w.pick(["reflect", "replicate", "circular"])
    forms = [f"F.pad({x}, {margins}, value={w.pick([0, 0, 1, -2])})"] * 3
    forms += [f"F.pad({x}, {tuple(map(abs, margins))}, {mode!r})", f"{x}.roll(2, {a})"]
    forms += [f"{x}.tril({w.pick([0, 1, -2])})", f"{x}.triu()", f"F.pixel_shuffle({x}, 2)"]
    forms += [f"{x}.repeat({[1 + (i == a) for i in range(x.ndim)]})"]
    return w.exact(w.pick([*forms, f"F.interpolate({x}, scale_factor=2.0)"]))


def concat(w, x):
    a = w.axis(x)
    parts = [x, w.peer(x), w.pick([x, f"{x}{at(a, w.pick(['1:', ':1', ':0']))}"])]
    parts = ", ".join(map(str, w.draw.sample(parts, w.pick([2, 3]))))
    return w.exact(f"torch.{w.pick(['cat', 'cat', 'stack'])}([{parts}], {a})")


def gather(w, x):
    a = w.axis(x)
    if w.chance(0.3):
        shape = [w.size(17) if i == a else size for i, size in enumerate(x.shape)]
        return w.exact(f"{x}.gather({a}, {w.index(x.shape[a], *shape)})")
    index = w.index(x.shape[a], w.size(33))
    forms = [f"{x}.index_select({a}, {index})", f"{x}{at(a, index)}", f"F.embedding({index}, {x})"]
    return w.exact(w.pick([*forms, f"{x}{at(a, f'-1 - {index}')}"]))


def scatter(w, x):
    a, y = w.axis(x), w.peer(x)
    if w.chance(0.3):
        return w.line(f"{x}.scatter_add({a}, {w.index(x.shape[a], *x.shape)}, {y})")
    index = w.index(x.shape[a], x.shape[a])
    return w.line(w.pick([f"{x}.index_add({a}, {index}, {y})", f"{x}.index_fill({a}, {index}, 3)"]))


def some_axes(w, x):
    return f"{sorted({w.axis(x) for _ in range(w.pick([1, 1, 2, 3]))})}, keepdim={w.chance(0.5)}"


def reduction(w, x):
    if w.chance(0.3):
        return w.line(f"{x}.{w.pick(['amax', 'amin'])}({some_axes(w, x)})", EQUAL)
    if w.chance(0.15):
        name = w.pick(["argmax", "argmin", "any", "all"])
        return w.line(f"{x}.{name}({w.axis(x)})", EQUAL, needs=EQUAL)
    name = w.pick(["sum(", "sum(", "mean(", "mean(", "logsumexp(", "var(", "std(", "norm(2, "])
    return w.line(f"{x}.{w.usually(name, 'norm(1, ', 'nansum(')}{some_axes(w, x)})")


def scan(w, x):
    a = w.axis(x)
    forms = [f"{x}.cumsum({a})", f"{x}.flip({a}).cumsum({a}).flip({a})"]
    near_one = f"({x}.tanh() / 16 + 1)"
    return w.line(w.pick([*forms, *forms, f"{near_one}.cumprod({a})", f"{near_one}.prod({a})"]))


def softmax(w, x):
    return w.line(f"{x}.{w.pick(['softmax', 'log_softmax'])}({w.axis(x)})")


def norm(w, x):
    if x.ndim < 2:
        raise Refused
    # What an infinite scale gives depends on which of eager's routines runs.
    channels, scale = x.shape[1], w.input(x.shape[1:2], "w", dtype=x.dtype, specials=())
    running = f"{scale}.detach(), {scale}.detach().abs() + 1"
    forms = [f"F.layer_norm({x}, {x}.shape[-{w.pick([1, 1, 2])}:])", f"F.instance_norm({x})"]
    forms += [f"F.rms_norm({x}, {x}.shape[-1:], eps=1e-5)", f"F.normalize({x}, eps=1e-3)"]
    forms += [f"F.group_norm({x}, {math.gcd(channels, w.pick([1, 4, 8]))}, {scale})"]
    forms += [f"F.batch_norm({x}, None, None, {scale}, training=True)"]
    return w.line(w.pick([*forms, f"F.batch_norm({x}, {running}, {scale})"]))


def product(w, x):
    if not x.ndim or not x.is_floating_point():
        raise Refused
    n, k = w.size(), x.shape[-1]
    if w.chance(0.6):
        return w.line(f"F.linear({x}, {w.weight(x, n, k)}, {w.maybe_weight(x, n)})")
    if w.chance(0.5):
        return w.line(f"{x} @ {w.weight(x, *x.shape[: -2 * w.chance(0.5)][:-2], n, k)}.mT")
    y = w.peer(x)
    return w.line(w.pick([f"{x} @ {y}.mT / {k}", f"{x}.mT @ {y}", f"{x} @ {w.weight(x, k)}"]))


def convolution(w, x):
    if not 3 <= x.ndim <= 5 or not x.is_floating_point():
        raise Refused
    rank, channels = x.ndim - 2, x.shape[1]
    groups = w.pick([1, 1, 1, 1, channels, math.gcd(channels, 4)]) or 1
    filters = groups * (w.size(65 // groups) if groups <= 4 else w.pick([1, 1, 2]))
    taps, stride = w.several(rank, [1, 1, 2, 3, 3, 3, 4, 5]), w.several(rank, [1, 1, 1, 2, 3])
    rest = f"{w.maybe_weight(x, filters)}, {stride}, {w.several(rank, [0, 0, 1, 1, 2])}"
    rest += f", dilation={w.several(rank, [1, 1, 1, 1, 2])}, groups={groups}"
    if w.chance(0.75):
        weight = w.weight(x, filters, channels // groups, *taps)
        return w.line(f"F.conv{rank}d({x}, {weight}, {rest})")
    weight = w.weight(x, channels, filters // groups, *taps)
    extra = tuple(w.draw.randrange(step) for step in stride)
    return w.line(f"F.conv_transpose{rank}d({x}, {weight}, {rest}, output_padding={extra})")


def pool(w, x, kinds=("max", "avg")):
    if not 3 <= x.ndim <= 5:
        raise Refused
    rank, kind = x.ndim - 2, w.pick(kinds)
    gives = EQUAL if kind == "max" else ROUNDED
    if w.chance(0.2):
        return w.line(f"F.adaptive_{kind}_pool{rank}d({x}, {w.several(rank, [1, 2, 3])})", gives)
    window = w.several(rank, [2, 2, 3, 4])
    rest = f"{w.pick([window, w.several(rank, [1, 2, 3])])}, {w.usually(0, 1)}"
    rest += f", ceil_mode={w.chance(0.25)}"
    if w.chance(0.2):
        rest += ", dilation=2" if kind == "max" else ", count_include_pad=False"
    return w.line(f"F.{kind}_pool{rank}d({x}, {window}, {rest})", gives)


def overlaps_itself(x):
    steps = sorted((s, n) for s, n in zip(x.stride(), x.shape, strict=True) if n > 1)
    return any(step <= sum(s * (n - 1) for s, n in steps[:i]) for i, (step, _) in enumerate(steps))


def mutation(w, x):
    """A write to all or part of x, which may be a view of an argument or of an earlier value."""
    x = w.pick([x, w.pick(w.values)])
    aliases = [y for y in w.values if storage_of(y) == storage_of(x)]
    if overlaps_itself(x) or overlaps_itself(aliases[0]) or w.program.gradients:
        raise Refused
    a, y = w.axis(x), w.peer(x)
    to, start = w.pick([(":", ":"), (":", ":"), ("1:", ":-1"), (":-1", "1:"), ("0", "-1")])
    source = f"{y}{at(a, start)}"
    if storage_of(y) == storage_of(x):  # Eager's answer would depend on the order of its writes.
        source = w.pick([f"{source}.clone()", f"{source} * 2", f"{y}.flip({a}){at(a, start)}"])
    form = w.pick([f"add_({source})", f"mul_({source})", f"copy_({source})", "zero_()", "neg_()"])
    w.exact(f"{x}{at(a, to)}.{form}")
    return w.pick([x, w.pick(w.values)])


def running_statistics(w, x):
    if x.ndim < 2 or w.program.gradients:
        raise Refused
    mean, variance = (w.input(x.shape[1:2], "w", dtype=x.dtype, values="positive") for _ in "mv")
    return w.line(f"F.batch_norm({x}, {mean}, {variance}, training=True)")


POINTWISE = [
    activation,
    activation,
    elementary,
    arithmetic,
    arithmetic,
    choice,
    jump,
    integer,
    cast,
]
MOVES = [view, view, view, view, rearrangement, rearrangement, concat, gather, mutation, mutation]
ROOTS = [reduction, reduction, scan, softmax, norm, product, convolution, convolution, pool, pool]
OPERATORS = [*POINTWISE, *MOVES, *ROOTS, scatter, running_statistics]
