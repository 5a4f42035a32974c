"""Finding, loading and sizing problems."""

import pytest
import torch

from balun.tools import machine
from balun.tools.errors import UsageError
from balun.tools.instance import instantiate, survey
from balun.tools.problems import find_problems
from balun.tools.settings import Settings


def problem_at(path):
    (problem,) = find_problems([str(path)])
    return problem


@pytest.mark.parametrize(
    ("name", "flops", "outputs"),
    [
        ("conv2d-mish-mish", 2 * 64 * 128 * 254 * 254 * 64 * 9, 64 * 128 * 254 * 254),
        ("densenet121-transition", 2 * 128 * 64 * 256 * 256 * 32, 128 * 64 * 128 * 128),
        ("cumsum-reverse", 0, 32768 * 32768),
        ("vanilla-rnn-hidden", 2 * 256 * 8 * 256 * (1280 + 128), 256 * 8 * 128),
        ("tall-skinny-matmul", 2 * 32768 * 32768 * 32, 32768 * 32768),
    ],
)
def test_workloads_have_their_published_sizes(name, flops, outputs):
    needs = survey(problem_at(name).load(), torch.float32)
    assert (needs.flops, needs.output_bytes, needs.read_only) == (flops, 4 * outputs, True)


def test_a_checkout_gives_its_levels_in_order(write_problem, tmp_path):
    for name in ("bench/level1/10_b.py", "bench/level1/9_a.py", "bench/level2/1_c.py", "setup.py"):
        write_problem(name)
    names = [problem.name for problem in find_problems([str(tmp_path)])]
    assert names == ["level1/9_a", "level1/10_b", "level2/1_c"]


def test_the_survey_sees_temporaries_die_and_inputs_change(write_problem):
    path = write_problem("p.py", "return x.add_(1).exp().exp().exp().exp()", 1000, 1000)
    needs = survey(problem_at(path).load(), torch.float32)
    assert needs.peak_bytes == pytest.approx(3 * 4e6, rel=0.01)
    assert not needs.read_only


@pytest.mark.parametrize(("batch", "width", "left"), [(4096, 50_000, 2048), (8, 24, 8)])
def test_shrinking_lowers_only_the_batch(write_problem, batch, width, left):
    problem = problem_at(write_problem("p.py", batch_size=batch, width=width))
    instance = instantiate(problem, Settings(device="cpu", shrink=True))
    assert instance.inputs[0].shape == (left, width)
    assert instance.shrunk_from == (None if left == batch else batch)


def test_short_memory_is_refused_or_fitted_but_never_below_two(write_problem, monkeypatch):
    problem = problem_at(write_problem("p.py", batch_size=1000, width=1000))
    monkeypatch.setattr(machine, "usable_memory", lambda device: 2e6)
    with pytest.raises(UsageError, match=r"out of memory.*--fit"):
        instantiate(problem, Settings(device="cpu"))
    assert instantiate(problem, Settings(device="cpu", fit=True)).batch_size == 250
    monkeypatch.setattr(machine, "usable_memory", lambda device: 77_000)
    with pytest.raises(UsageError, match="out of memory"):
        instantiate(problem, Settings(device="cpu", fit=True))


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"x = 1", "defines no Model"), (b"\nclass Model(:", "line 2"), (b"\xff\x00", "syntax")],
)
def test_bad_files_name_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.py").write_bytes(text)
    with pytest.raises(UsageError, match=cause):
        problem_at(tmp_path / "bad.py").load()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "cumsum"], "cumsum-reverse"),
        (["bench", "--against", "tvm"], "onnxruntime"),
        (["bench", "--budget", "nan"], "above 0"),
        (["bench", "--plot", "plot.txt"], ".png"),
        (["compare", "missing.json"], "missing.json"),
    ],
)
def test_bad_arguments_get_one_line(cli, arguments, cause):
    done = cli(*arguments)
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
