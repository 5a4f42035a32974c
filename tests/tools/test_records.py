"""From raw results to figures, plots and records, and from records to rankings."""

import copy
import json
import os
from pathlib import Path

import pytest

from balun.tools import results

pytest.importorskip("rfc8785")
from balun.tools.compare import read_runs
from balun.tools.records import confidence95, digest, record_of

# A folder of other people's files: kernelindex/schemas, kernelindex/records and kernelbench/*.json.
REFERENCE = Path(os.environ.get("BALUN_TEST_REFERENCE", ""))
needs_reference = pytest.mark.skipif(
    "BALUN_TEST_REFERENCE" not in os.environ, reason="needs KernelIndex's files"
)


@pytest.fixture
def save(tmp_path):
    def write(name, value):
        (tmp_path / name).write_text(json.dumps(value))
        return tmp_path / name

    return write


def test_the_floor_takes_each_kernel_at_its_own_ceiling(gpu_result):
    assert results.floor_seconds(gpu_result) == pytest.approx(1e-4 + 2e-4 + 3e-4)
    gpu_result["contenders"]["balun"]["fallbacks"] = [{"operator": "aten.sort.default"}]
    assert results.floor_seconds(gpu_result) == 0


def test_a_failed_row_counts_against_fast_p(gpu_result):
    slower = copy.deepcopy(gpu_result)
    slower["contenders"]["balun"]["timing"]["seconds"] = 2.25e-3
    rows = [gpu_result, slower, {"failure": {}}]
    assert results.scores(rows, "eager") == pytest.approx((2, 2 / 3, 1 / 3))


def test_raw_results_become_a_table_a_plot_and_records(cli, save, gpu_result, tmp_path):
    pytest.importorskip("matplotlib")
    gpu_result["problem"] = "$\\oops$ [/b] <svg>\x1b[2J"
    records, plot = tmp_path / "records", tmp_path / "plot.svg"
    done = cli("report", save("raw.jsonl", gpu_result), "--records", records, "--plot", plot)
    assert done.code == 0
    assert all(text in done.out for text in ("$\\oops$ [/b] <svg>\\x1b[2J", "3.00x", "60%"))
    assert "<svg>" not in plot.read_text()
    texts = [path.read_text() for path in records.iterdir()]
    assert len(texts) == 3
    assert "someone" not in "".join(texts)


def test_digests_point_at_the_parts(gpu_result):
    record = record_of(gpu_result, "balun")
    for part in ("protocol", "environment", "workload", "implementation"):
        assert record["run"]["spec"][f"{part}Digest"] == digest(record[part])
    assert record["workload"]["spec"]["operationSpecDigest"] == digest(record["operation"])


def test_known_answers():
    hardware = {"vendor": "nvidia", "product": "NVIDIA H100", "formFactor": "PCIe"}
    spec = {"hardware": hardware | {"architecture": "sm_90"}, "software": {}}
    document = {
        "apiVersion": "kernelindex.dev/v1alpha1",
        "kind": "ExecutionEnvironment",
        "spec": spec,
    }
    assert digest(document).startswith("sha256:89f9b28b06758f22a1df331fea58bfde")
    assert confidence95(11.2e6, 276e3, 100, 10.8e6, 13.1e6) == [11145904, 11254096]
    assert confidence95(5.06e6, 4990, 100, 5.06e6, 5.09e6) == [5060000, 5060978]


def test_a_record_is_ranked_with_the_baseline_of_its_problem(cli, save, gpu_result):
    stats = {"mean": 3.15, "min": 3, "max": 4, "hardware": "NVIDIA H100 80GB HBM3"}
    baseline = {
        "level3": {"13_DenseNet121TransitionLayer.py": stats, "1_MLP.py": stats, "2.py": None}
    }
    done = cli(
        "compare", save("base.json", baseline), save("a.json", record_of(gpu_result, "balun"))
    )
    assert done.code == 0
    assert done.out.index("a.json") < done.out.index("base.json") < done.out.index("3.15x")
    assert "MLP" not in done.out


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda r: r["machine"].update(product="NVIDIA H100 PCIe"), "hardware is NVIDIA H100 PCIe"),
        (lambda r: r.update(shrunk_from=128, batch_size=4), "sizes is batch_size 4"),
        (lambda r: r.update(dtype="bfloat16"), "dtype is bfloat16"),
        (lambda r: r["precision"].update(matmul="tf32"), "precision is"),
    ],
)
def test_unlike_runs_are_not_ranked(cli, save, gpu_result, change, why):
    first = save("a.json", record_of(gpu_result, "balun"))
    change(gpu_result)
    done = cli("compare", first, save("b.json", record_of(gpu_result, "eager")))
    assert done.code == 1
    assert why in done.out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_record_is_found_in_a_saved_page(gpu_result, tmp_path, encoding):
    record = json.dumps(record_of(gpu_result, "balun"), indent=0, ensure_ascii=False)
    page = f"Title {{draft}} · 276 µs\n{record}Cite this record {{"
    (tmp_path / "page.txt").write_text(page, encoding, newline="\r\n")
    assert [run.seconds for run in read_runs(tmp_path / "page.txt")] == [1e-3]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-200], "damaged"),
        (lambda text: text[100:], "damaged"),
        (lambda text: text.replace("80GB HBM3", "PCIe"), "environment does not match its digest"),
        (lambda text: text.replace('"mean": 1000000', '"mean": 1000'), "minimum"),
        (lambda text: text.replace('"timing"', '"timings"'), "lacks 'timing'"),
        (lambda text: "", "no KernelIndex record"),
    ],
)
def test_a_damaged_record_gets_one_line(cli, gpu_result, tmp_path, damage, cause):
    (tmp_path / "a.json").write_text(damage(json.dumps(record_of(gpu_result, "balun"))))
    done = cli("compare", tmp_path / "a.json")
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert cause in done.err


def test_the_repositorys_records_open_from_their_folders(cli):
    folder = Path(__file__).parents[2] / "records"
    files = list(folder.rglob("*.json"))
    done = cli("compare", folder)
    assert done.code == 0
    assert files
    assert [file.name for file in files if file.name not in done.out] == []


@pytest.mark.parametrize("value", [[], {"contenders": 3}, {"run": {}}])
def test_report_refuses_other_json(cli, save, value):
    assert cli("report", save("other.json", value)).code == 2


@needs_reference
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["balun", "inductor"])
def test_records_are_valid_under_the_schemas(gpu_result, name, device):
    jsonschema = pytest.importorskip("jsonschema")
    schemas = [json.loads(p.read_text()) for p in REFERENCE.glob("kernelindex/schemas/*.json")]
    by_kind = {schema["properties"]["kind"]["const"]: schema for schema in schemas}
    gpu_result["machine"] |= {"device": device, "threads": 2}
    for part in record_of(gpu_result, name).values():
        jsonschema.validate(part, by_kind[part["kind"]])


@needs_reference
def test_published_records_are_read_and_the_pcie_one_stands_apart(cli):
    records = REFERENCE / "kernelindex/records"
    done = cli("compare", records, REFERENCE / "kernelbench/h100-sxm-inductor.json")
    assert done.code == 0
    (apart,) = (line for line in done.out.splitlines() if "not ranked" in line)
    assert "TransitionLayer" in apart
    assert "PCIe against NVIDIA H100 80GB HBM3" in apart or "HBM3 against NVIDIA H100 PCIe" in apart
    page = (records / "vanilla-rnn-hidden.txt").read_text()
    record = json.JSONDecoder().raw_decode(page, page.index("{"))[0]
    assert digest(record["run"]).startswith("sha256:865adc770427c5c59f6c4bf")
