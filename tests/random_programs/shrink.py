"""Makes a failing program smaller, for as long as it still fails."""

from dataclasses import fields, replace

import torch
import torch.nn.functional as F
from generator import without_unused
from program import ROUNDED, Input, name_of, names_in


def with_line(program, index, *lines):
    return replace(program, lines=(*program.lines[:index], *lines, *program.lines[index + 1 :]))


def with_fewer_lines(program):
    scope = {"torch": torch, "F": F, **{x.name: x.tensor(program.seed, {}) for x in program.inputs}}
    exec("\n".join(program.lines), scope)
    for name in map(name_of, program.lines):
        yield replace(program, outputs={name: program.outputs.get(name, ROUNDED)})
    for i, line in reversed(list(enumerate(program.lines))):
        name, value = name_of(line), scope[name_of(line)]
        yield with_line(program, i)
        if line.split(" = ")[-1] in scope:
            continue
        fresh = Input(f"x{900 + int(name[1:])}", tuple(value.shape), value.dtype)
        if value.is_floating_point():
            grown = replace(program, inputs=(*program.inputs, fresh))
            yield with_line(grown, i, f"{name} = {fresh.name}")
        for operand in sorted(names_in(line) - {name}):
            yield with_line(program, i, f"{name} = {operand}")


def with_a_default(record, names):
    for field in fields(record):
        if field.name in names:
            yield replace(record, **{field.name: field.default})


def simpler_programs(program):
    yield from map(without_unused, with_fewer_lines(program))
    yield from with_a_default(
        program, ["sizes", "freeze", "gradients", "threads", "cpu", "gpu", "tf32"]
    )
    for x in program.inputs:
        plainer = [*with_a_default(x, ["specials", "layout"])]
        plainer += [replace(x, specials=(special,)) for special in x.specials]
        plainer += [replace(x, values="normal")] * (x.values in ("ties", "offset", "wide"))
        for y in plainer:
            yield replace(program, inputs=tuple(y if z is x else z for z in program.inputs))


def shrunk(program, fails):
    tried = {repr(program)}
    while True:
        for simpler in simpler_programs(program):
            if repr(simpler) in tried:
                continue
            tried.add(repr(simpler))
            if fails(simpler):
                program = simpler
                break
        else:
            return program
