"""The tools on Balun itself."""

import json

import torch
from torch import nn

import balun
from balun.tools import results


def test_explain_shows_kernels_and_leaves_the_model_alone():
    model, x = nn.Sequential(nn.BatchNorm1d(24), nn.Linear(24, 16), nn.Tanh()), torch.rand(8, 24)
    brief = balun.explain(model, x)
    kernels = [kernel for report in brief.reports for kernel in report["kernels"]]
    assert sum(kernel["flops"] for kernel in kernels) == 2 * 8 * 24 * 16
    assert "tanh" in str(brief)
    assert "source of" not in str(brief)
    assert model[0].num_batches_tracked == 0

    full = balun.explain(model, x, ir=True, source=True, time=True)
    assert all(text in str(full) for text in ("IR:", "source of", "B/s"))


def test_explain_gives_the_reason_for_what_pytorch_runs():
    def program(x):
        x = torch.linalg.inv(x.exp())
        torch._dynamo.graph_break()
        return x + 1

    explanation = balun.explain(program, torch.eye(3))
    operators = " ".join(fallback["operator"] for fallback in explanation.fallbacks)
    assert "linalg_inv" in operators
    assert "graph break" in operators
    assert all(fallback["reason"] in str(explanation) for fallback in explanation.fallbacks)


def test_bench_compiles_cold_and_finds_the_floor(cli, write_problem):
    options = ["--strict", "--against", "eager", "--budget", "0.01", "--json"]
    done = cli("bench", write_problem("p.py"), *options)
    result = json.loads(done.out)
    assert done.code == 0
    assert [report["binaries_cached"] for report in results.subject(result)["reports"]] == [0]
    assert results.speedup(result, "eager") > 0
    assert results.floor_seconds(result) > 0


def test_doctor_passes_and_names_a_missing_compiler(cli, monkeypatch):
    assert cli("doctor").code == 0
    monkeypatch.setenv("CC", "no-such-compiler")
    done = cli("doctor")
    assert done.code == 1
    assert "`no-such-compiler` does not run; install" in done.out
