"""A few of the programs of random_programs.py, and proof that it finds and shrinks a fault."""

import pytest
import random_programs
import torch
from random_programs import Program, complaint, random_program, report, shrunk


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_gives_eagers_answer(seed):
    program = random_program(seed)
    assert complaint(program) is None, report(shrunk(program))


def test_a_fault_is_found_and_shrunk(monkeypatch):
    def compile_wrongly(model, **_):
        uses_tanh = "tanh" in model.function.__code__.co_names
        return lambda x: tuple(y + 1 if uses_tanh else y for y in model(x))

    monkeypatch.setattr(random_programs.torch, "compile", compile_wrongly)
    lines = ("v0 * 2", "torch.tanh(v1)", "v2.flip(0)", "v3.sum(1)")
    program = Program(0, (3, 4), "x", torch.float32, None, "frozen", (), lines, (4,))
    assert "off by" in complaint(program)
    assert shrunk(program).lines == ("v0", "torch.tanh(v1)")
