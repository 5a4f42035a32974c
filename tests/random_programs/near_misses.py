"""The patterns that rewrites and fusions look for, often with one detail that makes them illegal.

Each function writes a few lines. Any of them may also become an output, or be read again later,
which is a near miss for every rewrite that needs a value to itself.
"""

import operators
import torch
from operators import at
from program import EQUAL, SAME_BITS
from writer import Refused


def of_rank(w, x, *ranks):
    """x, or a new argument if it does not suit."""
    if x.ndim in ranks and x.is_floating_point() and x.numel():
        return x
    dtype = w.dtype if w.dtype.is_floating_point else torch.float32
    shape = [w.size(5), *(w.size(17) for _ in range(w.pick(ranks) - 1))]
    return w.input(shape, dtype=dtype)


def identities(w, x):
    """simplify.c. The sign of a zero counts, unless x is already rounded."""
    if w.chance(0.6):
        x = w.input(x.shape, dtype=x.dtype, values="ties")
    forms = [f"{x} / {w.pick([1, 2, -4, 0.5, 2.0**14, 2.0**-12, 0])}", f"-(-{x})", f"{x} - {x}"]
    forms += [f"torch.where({x} > 0, {x}, {x})"]
    for number in (w.pick(["0", "0.0"]), w.pick(["-0.0", "1", "1.0", "-1"])):
        number = w.usually(number, f"torch.full_like({x}, {number})", f"({x} - {x})")
        forms += [f"{x} + {number}", f"{x} - {number}", f"{number} - {x}", f"{x} * {number}"]
    w.kept += map(w.exact, w.draw.sample(forms, 4))
    return w.kept[-1]


def casts(w, x):
    return operators.cast(w, operators.cast(w, x))


def mish(w, x):
    inner = w.usually(x, w.peer(x), f"-{x}")
    options = w.usually("", ", beta=2", ", threshold=1", ", threshold=25")
    soft = w.usually(f"F.softplus({inner}{options})", f"{inner}.clamp(max=9).exp().log1p()")
    factor = w.line(f"{soft}.{w.usually('tanh', 'sigmoid')}()")
    return w.line(w.pick([f"{x} * {factor}", f"{factor} * {x}"]))


def extreme(w, x):
    a, name = w.axis(x), w.pick(["max", "min"])
    position = w.usually(f"{x}.{name}({a})[1]", f"{x}.arg{name}({w.axis(x)})", f"{x}.argmin({a})")
    w.kept.append(w.line(position, EQUAL, needs=EQUAL))
    return w.line(w.pick([f"{x}.{name}({a})[0]", f"{x}.a{name}({a})"]), EQUAL)


def linear_step(w, y):
    number = w.usually("0.5", "0.0", "torch.inf", "-3")
    steps = [lambda: f"{y} * {number}", lambda: f"{y} + {w.broadcast(y)}", lambda: f"2 - {y}"]
    steps += [lambda: f"{y} * {w.broadcast(y)}", lambda: f"{y} + {w.peer(y)}"]
    steps += [lambda: f"{y} / ({w.broadcast(y)}.abs() + {w.usually(1, 0)})"]
    return w.line(w.usually(w.pick(steps), lambda: f"3 / ({y}.abs() + 1)", lambda: f"{y} * {y}")())


def average(w, x):
    """average.c and presum.c"""
    w.special |= not w.program.gradients and w.chance(0.4)
    if w.chance(0.6):
        y = operators.convolution(w, of_rank(w, x, 3, 4, 4, 5))
    else:
        y = operators.product(w, of_rank(w, x, 2, 3))
    for _ in range(w.pick([0, 1, 1, 2])):
        others = [operators.view, operators.view, operators.rearrangement, operators.concat]
        y = w.usually(linear_step, *others, operators.norm)(w, y)
    if y.ndim >= 3 and w.chance(0.5):
        return operators.pool(w, y, ["avg"] * 9 + ["max"])
    return w.line(f"{y}.{w.pick(['sum', 'mean'])}({operators.some_axes(w, y)})")


def attention(w, x):
    q = of_rank(w, x, 2, 3, 4, 4)
    *batch, queries, features = q.shape
    keys = w.pick([queries, w.size(), w.size()])
    batch = w.usually(batch, [1] * len(batch))
    k = w.peer(q) if keys == queries else w.like(q, *batch, keys, features)
    v = w.usually(w.like(q, *k.shape[:-1], w.pick([features, w.size(33)])), k)
    hidden = w.input((queries, keys), dtype=torch.bool, values=range(w.pick([2, 2, 5])))
    if w.chance(0.3):
        mask = w.pick(["", ", is_causal=True", f", {hidden}", f", {w.like(q, queries, keys)}"])
        return w.line(f"F.scaled_dot_product_attention({q}, {k}, {v}{mask})")
    s = w.line(f"{q} @ {k}.mT * {w.usually(round(features**-0.5, 3), -0.1, 1)}")
    future = f"torch.ones_like({hidden}).{w.usually('triu(1)', 'triu(0)', 'triu(3)', 'tril(-1)')}"
    changes = [f"{s}.masked_fill({future}, {w.usually('-torch.inf', -1e4, 0)})", f"{s}.tanh() * 3"]
    changes += [f"{s}.masked_fill(~{hidden}, -torch.inf)", f"{s} + {w.broadcast(s)}"]
    if w.chance(0.7):
        s = w.line(w.usually(w.pick(changes), f"{s}.flip(-1)", f"{s}.mT", f"{s} - {s}.mT"))
    others = ["softmax(-2)", "softmax(0)", "log_softmax(-1)", "relu()", "softmax(-1).mT"]
    others += ["softmax(-1).flip(-1)", "softmax(-1).square()", "softmax(-1).roll(1, -2)"]
    p = w.line(f"{s}.{w.usually('softmax(-1)', *others)}")
    return w.line(w.usually(f"{p} @ {v}", f"{v}.mT @ {p}.mT", f"{p}.mT @ {q}"))


def at_one_step(w, steps, usual, odd):
    """An expression that is the same at every step of a loop, or differs at one."""
    return w.usually(usual, f"({odd} if t == {w.draw.randrange(steps)} else {usual})")


def cell(w, x, h):
    """The next h, from h, g (the h before it) and the step's input u."""
    steps, width, features = x.shape[0], h.shape[-1], x.shape[-1]

    def weight(*shape):
        return w.input(shape, "w", dtype=x.dtype, values="weights")

    square = weight(width, width)
    square = at_one_step(w, steps, square, w.pick([weight(width, width), f"{square}.T"]))
    others = ["h.flip(-1)", "h.roll(1, 0)", "F.layer_norm(h, h.shape[-1:])", "(h + g)", "g"]
    h = w.usually("h", *others, at_one_step(w, steps, "h", "g"))
    act = at_one_step(w, steps, w.pick(["torch.tanh", "torch.relu"]), "torch.sigmoid")
    rate = w.pick([at_one_step(w, steps, "0.5", "0.25"), "(1 / (t + 2))"])
    inward = f"F.linear(u, {weight(width, features)})"
    return w.pick(
        [
            f"{act}(F.linear({h}, {square}) + {inward})",
            f"{act}(F.linear(torch.cat([u, {h}], -1), {weight(width, features + width)}))",
            f"{act}(torch.cat([{h}, u], -1) @ {weight(width, features + width)}.T) - h * {rate}",
            f"F.glu(F.linear({h}, {weight(2 * width, width)})) * {rate} + {inward}",
            f"torch.lerp({h}, {act}({inward}), torch.sigmoid(h @ {square}))",
            f"{h} * {rate} + {w.pick([inward, 'u[..., :1]'])}",
        ]
    )


def loop(w, x):
    """split.c, reroll.c and batch.c"""
    shape = [w.pick([2, 3, 4, 4, 5, 6]), *w.several(w.usually(1, 0, 2), [1, 2, 3, 5]), w.size(33)]
    suits = x.ndim == 3 and 2 <= x.shape[0] <= 6 and x.is_floating_point()
    x = x if suits else w.like(of_rank(w, x, 1, 2, 3, 4), *shape)
    steps, h = x.shape[0], w.like(x, *x.shape[1:-1], w.size(33))
    order = w.usually("t", "-1 - t", f"t * t % {steps}", "0", at_one_step(w, steps, "t", "0"))
    shown = w.usually("h", "g", "h * u[..., :1]", f"h @ {w.weight(x, h.shape[-1], w.size(17))}")
    result = w.usually(f"torch.stack(ys, {w.pick([0, 0, 1])})", "h", "ys[1] + ys[-1]", "sum(ys)")
    return w.line(
        f"h = g = {w.usually(h, f'torch.zeros_like({h})')}\n"
        f"ys = []\n"
        f"for t in range({steps}):\n"
        f"    u = {x}[{order}]\n"
        f"    h, g = {cell(w, x, h)}, h\n"
        f"    ys.append({shown})\n"
        f"{result}"
    )


def steps_alike(w, x):
    """batch.c"""
    x = of_rank(w, x, 2, 3, 4)
    a = w.draw.randrange(x.ndim - 1)
    size, steps = x.shape[a], w.pick([2, 3, 4, 4, 5])
    places = ["t", "t", "-1 - t", "2 * t", "t * t", "t // 2", at_one_step(w, steps, "t", "0")]
    u = f"{x}{at(a, w.usually(f'({w.pick(places)}) % {size}', 't : t + 2', '2 * t : 2 * t + 2'))}"
    weight = w.weight(x, w.size(17), x.shape[-1])
    weight = at_one_step(w, steps, weight, w.weight(x, *weight.shape))
    act = at_one_step(w, steps, "torch.tanh", "torch.relu")
    forms = [f"{act}(F.linear({u}, {weight}))"] * 3 + [f"{act}({u}) * t", f"{u}.cumsum(-1)"]
    forms += [f"{u}.sum({at_one_step(w, steps, 0, -1)})", f"F.pad({u}, (t, 5 - t)) * 2"]
    forms += [f"{act}({u}).roll(t, -1)", f"{u}.softmax(-1)", f"F.pad({u}, (1, 0), value=t) + 1"]
    join = w.pick(["stack", "stack", "cat"])
    return w.line(f"torch.{join}([{w.pick(forms)} for t in range({steps})], {w.pick([0, -1])})")


def growing_concat(w, x):
    """nest.c, and concats that lie inside one another."""
    x = of_rank(w, x, 2, 3, 4)
    a, parts = w.usually(1, 0, x.ndim - 1), [x]
    for _ in range(w.pick([2, 2, 3])):
        parts.append(w.line(f"{x}{at(a, w.pick([':1', ':2', ':']))}.tanh() + {len(parts)}"))
        order = w.usually(parts, parts[::-1], parts[1:], [*parts, x])
        whole = w.exact(f"torch.cat([{', '.join(map(str, order))}], {a})")
        others = [i for i in range(x.ndim) if i != w.usually(a, 0)]
        forms = [f"F.batch_norm({whole}, None, None, training=True)", f"{whole}.mean({others})"]
        w.kept.append(w.line(w.pick([*forms, f"{whole}.amax({others})", f"{whole} * 2"])))
    return whole


def passes(w, x):
    """Several reduces of one row in one kernel, unless an element needs another row's result."""
    x = of_rank(w, x, 2, 3, 4)
    a = w.axis(x)
    for _ in range(w.pick([1, 2, 2])):
        name = w.pick(["mean", "amax", "logsumexp", "sum"])
        row = w.line(f"{x}.{name}({w.usually(a, w.axis(x))}, keepdim=True)")
        b = w.axis(x)
        moved = [f"{row}.flip({b})", f"{row}.roll(1, {b})", f"{row}.transpose({a}, {b})"]
        row = w.usually(row, *moved, f"{row}{at(b, ':1')}")
        x = w.line(f"{w.usually(x, f'{x}.flip({w.axis(x)})')} - {row}")
        if w.chance(0.3):
            x = w.pick([operators.view, operators.activation])(w, x)
    return x


def update(w, x):
    """An argument is overwritten in place, unless something still needs what it held."""
    if w.program.gradients:
        raise Refused
    x = w.input(w.usually(x.shape, x.shape[-1:] * 2), dtype=x.dtype, layout="rows")
    a = w.axis(x)
    moved = [f"{x}.flip({a})", f"{x}.roll(1, {a})", f"{x}.transpose(0, -1)", f"{x}{at(a, ':1')}"]
    reads = [f"{w.pick([x, *moved])} * 2", f"{x}.sum({a}, keepdim=True)", f"{x}.cumsum({a})"]
    reads += [f"{x}.softmax({a})", f"{x} @ {w.weight(x, x.shape[-1], x.shape[-1])}"]
    if w.chance(0.5):
        w.kept.append(w.line(w.pick(reads)))
    y = w.line(w.pick(reads))
    w.line(f"{x}.{w.pick(['copy_', 'add_', 'mul_'])}({y})", SAME_BITS)
    return w.pick([x, y])


def network(w, x):
    """Layers that keep images channels-last, or take turns on bands of them."""
    x = of_rank(w, x, 3, 4, 4, 4, 5)
    if w.chance(0.4):  # As Winograd's algorithm likes them.
        x = w.like(x, w.pick([1, 2]), w.pick([24, 32, 33, 64]), *w.several(2, [8, 11, 14, 17]))
        weight = w.weight(x, w.pick([17, 32, 48]), x.shape[1], 3, 3)
        x = w.line(f"F.conv2d({x}, {weight}, padding={w.usually(1, 0, 2)})")
    else:
        x = operators.convolution(w, x)
    layers = [operators.activation, operators.arithmetic, operators.view, operators.concat]
    x = w.pick(layers)(w, x)
    layers = [operators.pool, operators.norm, operators.convolution, operators.reduction]
    return w.pick([*layers, operators.softmax])(w, x)


NEAR_MISSES = [identities, casts, casts, mish, extreme, average, average, average, attention]
NEAR_MISSES += [attention, loop, loop, steps_alike, growing_concat, passes, update]
NEAR_MISSES += [network, network]
