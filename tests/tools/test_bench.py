"""`balun bench` and `check` from end to end. The harness's own tests judge a stand-in backend."""

import json
from contextlib import closing

import pytest
import torch

from balun.tools import measure
from balun.tools.problems import find_problems
from balun.tools.settings import Settings
from balun.tools.suite import Job, run_suite

STAND_IN = ["--device", "cpu", "--backend", "aot_eager"]
QUICK = ["--against", "eager", "--budget", "0.01"]


def test_a_wrong_result_or_a_crash_costs_one_row(cli, write_problem, tmp_path):
    write_problem("level1/1_[red]good.py")
    write_problem("level1/2_wrong.py", "return x * (1.01 if torch.compiler.is_compiling() else 1)")
    write_problem("level2/1_crash.py", "os.kill(os.getpid(), 9)")
    write_problem("level2/2_typo.py", "return (")
    records = tmp_path / "records"
    options = ["--jobs", 2, "--json", "--records", records]
    done = cli("bench", tmp_path / "problems", *STAND_IN, *QUICK, *options)

    good, wrong, crash, typo = map(json.loads, done.out.splitlines())
    assert done.code == 1
    assert good["contenders"]["aot_eager"]["timing"]["samples"] >= 3
    assert good["machine"]["variables"]["THP_MEM_ALLOC_ENABLE"] == "1"
    assert wrong["contenders"]["aot_eager"]["status"] == "incorrect_numerical"
    assert "timing" not in wrong["contenders"]["aot_eager"]
    assert wrong["ceilings"] == good["ceilings"]
    assert crash["failure"]["status"] == "resource_exceeded"
    assert "syntax error" in typo["failure"]["reason"]
    assert "level1/1_[red]good" in done.err
    assert len(list(records.iterdir())) == 4
    assert "level1/2_wrong: aot_eager" in cli("compare", records).out


def test_a_suite_times_out_and_resumes(write_problem):
    paths = [write_problem("a.py", "time.sleep(999)"), write_problem("b.py", "time.sleep(999)")]
    suite = "check", find_problems(map(str, paths)), Settings(timeout=0.2), lambda stage: None
    with closing(run_suite(*suite)) as interrupted:
        assert next(interrupted)["failure"]["status"] == "timeout"
    assert ["resumed" in result for result in run_suite(*suite)] == [True, False]
    assert ["resumed" in result for result in run_suite(*suite)] == [False, False]


def test_check_finds_what_uniform_inputs_hide(cli, write_problem):
    path = write_problem("p.py", "return x + 0 if torch.compiler.is_compiling() else x.relu()")
    done = cli("check", path, *STAND_IN, "--json")
    checks = json.loads(done.out)["checks"]
    assert done.code == 1
    assert [kind for kind in checks if checks[kind]["status"] == "passed"] == ["given", "offset"]


class Parent:
    """The other end of a job's pipe, for benchmarks in this process."""

    def send(self, message):
        pass

    def recv(self):
        return {}


def bench_here(path, **settings):
    settings = Settings(device="cpu", budget=0.01, **settings)
    job = Job("bench", find_problems([str(path)])[0], settings, Parent())
    measure.bench(job)
    return job.result["contenders"]


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_kernel_that_trusts_old_output_memory_fails(write_problem, monkeypatch, jobs):
    remembered = []

    def make_contender(name, instance, settings, **options):
        def lazy(x):
            remembered[:] = remembered or [instance.model(x)]
            return remembered[0]

        return instance.model if name == "eager" else lazy

    monkeypatch.setattr(measure, "make_contender", make_contender)
    entries = bench_here(write_problem("p.py"), backend="lazy", against=("eager",), jobs=jobs)
    assert "NaN" in entries["lazy"]["reason"]
    assert entries["eager"]["status"] == "passed"


def test_random_and_mutating_programs_are_checked_from_one_state(write_problem):
    path = write_problem("p.py", "return torch.nn.functional.dropout(x.add_(1)), x[0]")
    torch.compiler.reset()
    assert bench_here(path, backend="aot_eager", against=())["aot_eager"]["status"] == "passed"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnxruntime_is_a_peer(write_problem):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    entries = bench_here(write_problem("p.py"), backend="eager", against=("onnxruntime",))
    assert entries["onnxruntime"]["status"] == "passed"
