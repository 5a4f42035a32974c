"""The program of a seed."""

import contextlib
import math
import platform
import random
from dataclasses import replace

import torch
from near_misses import NEAR_MISSES, network
from operators import FLOATS, INTEGERS, OPERATORS
from program import Program, name_of, names_in
from writer import Refused, Writer

LARGE = 1_000_000  # Elements enough to split among threads, and to outgrow a cache.
NARROWER_CPUS = ["x86-64"] if platform.machine() == "x86_64" else []
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    NARROWER_CPUS += ["x86-64-v3"]


def first_shape(w, elements):
    spatial = w.pick([0, 0, 1, 1, 2, 2, 2, 3])
    shape = [w.pick([1, 2, 3, 4, 9]) if spatial else w.size(), w.size(96 if spatial < 2 else 33)]
    for left in range(spatial, 0, -1):
        longest = max(2, int((elements / math.prod(shape)) ** (1 / left)))
        shape.append(w.draw.randint(longest // 4 + 1, longest))
    if w.chance(0.02):
        shape[w.draw.randrange(len(shape))] = 0
    round_shapes = [w.draw.sample([w.pick([256, 512, 1024]), w.pick([4, 16, 32])], 2)] * 2
    return w.pick(
        [shape] * 30 + [[], [w.draw.randint(1, elements)], [3, elements // 3], *round_shapes]
    )


def without_unused(program):
    """Lines that write to a tensor count as used."""
    used, lines = set(program.outputs), []
    for line in reversed(program.lines):
        if name_of(line) in used or "_(" in line or "training" in line:
            used |= names_in(line)
            lines.insert(0, line)
    inputs = tuple(x for x in program.inputs if x.name in used)
    return replace(program, inputs=inputs, lines=tuple(lines))


def random_program(seed):
    torch.set_num_threads(1)  # Eager's choice of routine, and so what it refuses, depends on it.
    draw = random.Random(seed)
    way = draw.choices(["fixed", "frozen", "varying", "both", "gradients"], [78, 10, 3, 2, 7])[0]
    program = Program((), (), {}, seed, freeze=way in ("frozen", "both"))
    program = replace(
        program,
        gradients=way == "gradients",
        threads=draw.choice([1, 2, 2, 2, 3, 7]),
        cpu=draw.choice(["", "", "", *NARROWER_CPUS]),
        gpu=draw.choice([90, 90, 90, 86]),
        tf32=draw.random() < 0.25,
    )
    dtypes = [torch.float32] * 24 + FLOATS * 2 + [*INTEGERS[::2], torch.bool] * (way != "gradients")
    dtype, elements = draw.choice(dtypes), draw.choices([200, 3000, LARGE], [40, 58, 2])[0]
    shape = first_shape(Writer(draw, program, dtype, elements), elements)
    if way in ("varying", "both"):
        varying = [size for size in {*shape[:1], *shape[2:][-2:-1]} if size > 1]
        growths = [{size: size + more for size in varying} for more in (1, draw.choice([4, 18]))]
        program = replace(program, sizes=tuple(growths))

    w = Writer(draw, program, dtype, max(6 * elements + 30_000, math.prod(shape)))
    x = w.input(shape)
    if not program.sizes and w.chance(0.08):  # Its axes are then all made from one.
        x = w.exact(f"{w.input([math.prod(shape)])}.view({shape})")
    steps = [draw.choice(OPERATORS) for _ in range(draw.choice([1, 2, 2, 3, 3, 4, 6]))]
    if w.chance(0.45):
        steps[2:] = []
        steps[draw.randrange(len(steps))] = draw.choice(NEAR_MISSES)
    if elements == LARGE and w.chance(0.4):
        steps = [network]
    for step in steps:
        for attempt in range(8):  # The same step a few times, then any other.
            with contextlib.suppress(Refused):
                x = w.pick(w.values) if w.chance(0.1) else x
                x = (step if attempt < 4 else draw.choice(OPERATORS))(w, x)
                break
    shown = [x, *w.kept, *draw.sample(w.values, w.chance(0.25))]
    outputs = {value.name: w.closeness_of(value.name) for value in shown}
    return without_unused(replace(w.program, outputs=outputs))
