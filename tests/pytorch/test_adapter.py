"""What torch.compile users can rely on, beside the values of operators."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import list_mode_options
from torch.testing import assert_close

import balun
from balun import _core, sessions
from balun.tools.correctness import assert_right


def interpreted(function, strict=True, **keywords):
    options = {"strict": strict, "reference": True}
    return torch.compile(function, backend="balun", options=options, **keywords)


def with_sort(x):
    return x.sin().sort().values.cos()


def test_importing_balun_does_not_import_torch():
    program = "import balun, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_unsupported_operator_runs_in_pytorch_between_segments():
    x = torch.randn(5, 3)
    run = interpreted(with_sort, strict=False)
    with balun.record() as recording:
        assert_close(run(x), with_sort(x))
        run(x)
    [fallback] = recording.fallbacks
    assert fallback.operator == "aten.sort.default"
    assert "no lowering" in fallback.reason
    assert len(recording.segments) == 2
    assert recording.compile_seconds > 0


def test_constants_and_restriding_do_not_split_a_segment():
    def f(x):
        y = x.sin() * torch.tensor([1.0, 2.0, 3.0])
        return F.adaptive_avg_pool1d(y.transpose(1, 2), 1).flatten(1) + 1

    x = torch.randn(2, 5, 3)
    with balun.record() as recording:
        torch.testing.assert_close(interpreted(f)(x), f(x))
    assert len(recording.segments) == 1
    with pytest.raises(BackendCompilerFailed, match="as_strided"):
        interpreted(lambda x: x.sin().as_strided((2, 5, 3), (1, 2, 10)) + 1)(x)


def test_weights_mapped_at_an_odd_address():
    """As safetensors may leave them."""
    weight = torch.frombuffer(bytearray(4 * 40 * 40 + 1), dtype=torch.float32, offset=1)
    weight = weight.view(40, 40).copy_(torch.randn(40, 40))
    assert weight.data_ptr() % 4
    x = torch.randn(20, 40)
    compiled = torch.compile(lambda x, w: x @ w + w[0], backend="balun", options={"strict": True})
    torch.testing.assert_close(compiled(x, weight), x @ weight + weight[0])


def test_strict_names_the_operator():
    with pytest.raises(BackendCompilerFailed, match=r"cannot compile aten\.sort\.default"):
        interpreted(with_sort)(torch.randn(5, 3))


def test_float64_attention_with_large_scores_is_declined():
    x = torch.randn(1, 1, 1024, 8, dtype=torch.float64)
    with pytest.raises(BackendCompilerFailed, match="scores would be stored"):
        interpreted(lambda x: F.scaled_dot_product_attention(x, x, x))(x)


INDEXED = {
    "index": (lambda x, i: x[i][0], -5),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "gather": (lambda x, i: x.gather(0, i[None]), 4),
    "embedding": (lambda x, i: F.embedding(i, x), 2**40),
    "nll_loss_forward": (lambda x, i: F.cross_entropy(x[:2], i), 3),
    "index_fill": (lambda x, i: x.index_fill(0, i, 1), 4),
    "scatter": (lambda x, i: x.scatter(0, i[None], 1), -1),
}


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("reference", [True, False])
def test_index_out_of_range_is_an_error_that_updates_nothing(name, reference):
    function, wrong = INDEXED[name]

    def f(x, index, count):
        result = function(x, index)
        count += 1
        return result

    options = {"strict": True, "reference": reference}
    run = torch.compile(f, backend="balun", options=options)
    x, count = torch.randn(4, 3), torch.zeros(())
    with pytest.raises((IndexError, RuntimeError)):
        f(x, torch.tensor([0, wrong]), count)
    with pytest.raises(IndexError, match=f"{name}: an index is out of range"):
        run(x, torch.tensor([0, wrong]), count)
    assert_close(run(x, torch.tensor([0, 2]), count), function(x, torch.tensor([0, 2])))
    assert count == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"stritc": True}}, "unknown option 'stritc'"),
        ({"options": {"strict": "no"}}, "must be True or False"),
        ({"mode": "fastest"}, "unknown mode 'fastest'"),
    ],
)
def test_unknown_choices_are_refused(keywords, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(torch.sin, backend="balun", **keywords)(torch.ones(2))


@pytest.mark.parametrize("mode", list_mode_options())
def test_inductors_modes_are_accepted(mode):
    x = torch.randn(9)
    assert_close(torch.compile(lambda x: x + 1, backend="balun", mode=mode)(x), x + 1)


def test_missing_compiler_is_an_error_and_no_fallback(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    with pytest.raises(_core.Error, match="no-such-compiler"):
        torch.compile(lambda x: x * 3, backend="balun")(torch.ones(2))


def test_random_operators_match_eager_under_one_seed():
    def f(x):
        return F.dropout(x.exp(), 0.5) + torch.rand_like(x)

    x, results = torch.randn(50), []
    for run in (f, interpreted(f)):
        torch.manual_seed(3)
        results.append(run(x))
    assert_close(*results)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(4, dtype=torch.complex64),
        lambda: torch.randn(4, dtype=torch.complex64).conj().imag,
        lambda: torch.randn((1,) * 13),
    ],
    ids=["complex", "negated", "thirteen axes"],
)
def test_tensors_beyond_balun_give_eagers_answer(make):
    x = make()
    assert_close(interpreted(lambda x: (x * 2).abs() + x, strict=False)(x), (x * 2).abs() + x)


@pytest.mark.parametrize(
    "shape", [(2, 4, 3, 5), (2, 4, 3, 5, 2), (2, 4, 1, 1), (2, 1, 3, 5), (2, 1, 3, 5, 2)]
)
def test_channels_last_survives_where_it_does_in_eager(shape):
    def f(x):
        y = F.group_norm(x, 1)
        return [y, y + 1, F.pad(x, (0, 0, 0, 0, 0, 1), "replicate")]

    x = torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    assert_right(f, interpreted(f), x)


def test_sizes_that_depend_on_data():
    def f(x):
        kept = x[x > 0]
        return (kept * 2).sum() + x.cos() * kept.shape[0]

    x = torch.randn(20)
    assert_close(interpreted(f, strict=False, fullgraph=True)(x), f(x))


def test_symbolic_sizes_stay_in_one_segment():
    conv = nn.Conv2d(2, 3, 3, stride=2).requires_grad_(False)

    def f(x):
        y = conv(x)
        rows = y.view(y.shape[0], -1, y.shape[3]).transpose(1, 2)
        return rows[:, : y.shape[3] // 2] * y.shape[2], y.shape[0] + 1

    run = interpreted(f, dynamic=True)
    for shape in [(4, 2, 11, 13), (5, 2, 14, 9), (3, 2, 7, 20)]:
        x = torch.randn(shape)
        with balun.record() as recording:
            got, want = run(x), f(x)
        assert len(recording.segments) == 1
        assert_close(got, want, check_stride=True)


def test_gradients_with_symbolic_sizes():
    def f(x, w):
        return (x @ w).tanh().flatten().softmax(0)[1:].square().sum()

    run, w = interpreted(f, dynamic=True), torch.randn(4, 5, requires_grad=True)
    for batch in (3, 7):
        x = torch.randn(batch, 4)
        assert_close(torch.autograd.grad(run(x, w), w), torch.autograd.grad(f(x, w), w))


def test_size_that_cannot_be_compiled_falls_back_alone():
    def f(x, shift):
        return F.pad(x, (shift - 5, 1), "replicate") + 1

    run, x = interpreted(f, strict=False, dynamic=True), torch.randn(2, 3, 9)
    for shift, fallbacks in [(7, 0), (3, 1), (6, 0)]:
        with balun.record() as recording:
            assert_close(run(x, shift), f(x, shift))
        assert len(recording.fallbacks) == fallbacks


def test_specialisations_are_cached_up_to_a_bound(monkeypatch):
    compiled, compile_program = [], _core.compile
    monkeypatch.setattr(sessions, "MOST_SPECIALISATIONS", 2)
    monkeypatch.setattr(
        _core, "compile", lambda *a, **k: compiled.append(a[2]) or compile_program(*a, **k)
    )
    run = interpreted(lambda x: x + 1, dynamic=True)
    for length in (2, 3, 2, 3, 4, 2):
        assert_close(run(torch.zeros(length)), torch.ones(length))
    assert [length for sizes in compiled for length in sizes.values()] == [2, 3, 4, 2]


def test_outputs_share_memory_exactly_as_in_eager():
    def f(x):
        y = x * 2
        return y[1:], y.t(), x * 2, (x + 1).view(2, 2, 6).transpose(0, 2), (x - 1)[:, 1::2]

    x = torch.randn(4, 6)
    got, want = interpreted(f)(x), f(x)
    assert_close(got, want, check_stride=True)
    assert [y.storage_offset() for y in got] == [y.storage_offset() for y in want]
    storages = [y.untyped_storage().data_ptr() for y in got]
    assert storages[0] == storages[1]
    assert len(set(storages)) == 4


def test_inputs_are_swapped_in_place_and_returned():
    def f(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return a

    a, b = torch.zeros(5), torch.ones(5)
    assert interpreted(f)(a, b) is a
    assert_close((a, b), (torch.ones(5), torch.zeros(5)))


def test_inputs_that_are_only_read_may_overlap():
    def f(total, a, b):
        total += a * b

    total, x = torch.zeros(4), torch.arange(5.0)
    interpreted(f)(total, x[1:], x[:-1])
    assert_close(total, x[1:] * x[:-1])


def double_then_add(a, b):
    a.mul_(2)
    return a + b


def test_graph_traced_on_separate_inputs_notices_overlapping_ones():
    run = interpreted(double_then_add, strict=False)
    run(torch.ones(8), torch.ones(8))
    got, want = torch.arange(12.0), torch.arange(12.0)
    assert_close(run(got[:8], got[4:]), double_then_add(want[:8], want[4:]))
    assert_close(got, want)


def test_strict_refuses_overlapping_inputs_before_writing():
    run, base = interpreted(double_then_add), torch.ones(16)
    run(torch.ones(8), torch.ones(8))
    with pytest.raises(_core.Unsupported, match="overlaps"):
        run(base[:8], base[4:12])
    assert_close(base, torch.ones(16))


def test_view_made_by_pytorch_keeps_an_updated_inputs_old_contents():
    def f(x):
        y = x.as_strided((3,), (2,)) * 2
        x.add_(1)
        return y

    got, want = torch.arange(6.0), torch.arange(6.0)
    assert_close((interpreted(f, strict=False)(got), got), (f(want), want))


def test_training_step_updates_statistics_and_gives_gradients():
    def step(run, model, x):
        run(x).square().sum().backward()
        return [*model.buffers(), *(parameter.grad for parameter in model.parameters())]

    def make():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 2)
        )

    x, ours, eager = torch.randn(8, 5), make(), make()
    assert_close(step(interpreted(ours), ours, x), step(eager, eager, x), rtol=1e-4, atol=1e-5)


def test_inference_mode_and_autocast():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3)
    ).eval()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        x = torch.randn(2, 2, 5, 5)
        assert_close(interpreted(model)(x), model(x), rtol=2e-2, atol=2e-2)


def test_segment_with_many_inputs_and_outputs():
    xs = [torch.randn(3) for _ in range(70)]
    assert_close(interpreted(lambda xs: [x + 1 for x in xs])(xs), [x + 1 for x in xs])


def test_recording_gives_sources_and_runs_kernels_alone(device):
    def f(x, total):
        total += x.cumsum(1).sum(0)
        return x.softmax(1)

    run = torch.compile(f, backend="balun")
    x, total = torch.randn(6, 7, device=device), torch.zeros(7, device=device)
    run(x, total)
    with balun.record(sources=True, timing=True) as recording:
        run(x, total)
    [recorded] = recording.segments
    assert "cumsum(" in recorded.report["program"]
    assert all(launch["source"] for k in recorded.report["kernels"] for launch in k["launches"])
    before = total.clone()
    for kernel in range(len(recorded.report["kernels"])):
        recorded.run_kernel(kernel)
    assert_close(recorded.run_kernel.written[0], x.softmax(1))
    assert_close(total, before)
    with pytest.raises(_core.Invalid, match="no kernel 99"):
        _core.run_kernel(recorded.run_kernel.compiled, 99, [], [])


@pytest.mark.cuda
def test_precision_switches_are_read_at_each_call(cuda):
    conv = nn.Conv2d(64, 64, 3, device=cuda).requires_grad_(False)
    run, x = torch.compile(conv, backend="balun"), torch.randn(4, 64, 32, 32, device=cuda)
    for precision in ("tf32", "ieee", "tf32"):
        torch.backends.cudnn.conv.fp32_precision = precision
        with balun.record() as recording:
            run(x)
        kernels = recording.segments[0].report["kernels"]
        assert any(kernel["tf32"] for kernel in kernels) == (precision == "tf32")


@pytest.mark.cuda
def test_work_goes_on_the_current_stream_and_can_be_captured(cuda):
    def f(x):
        return (x @ x).softmax(0).cumsum(1)

    run, x = torch.compile(f, backend="balun"), torch.randn(96, 96, device=cuda)
    run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    x.normal_()
    graph.replay()
    assert_close(y, f(x), rtol=1e-4, atol=1e-4)


@pytest.mark.cuda
def test_cpu_scalar_beside_gpu_tensors(cuda):
    x, scale = torch.randn(9, device=cuda), torch.tensor(2.0)
    run = torch.compile(lambda x, scale: x.sin() * (scale + 1), backend="balun")
    assert_close(run(x, scale), x.sin() * 3)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("tracks", [False, True])
def test_a_batch_norm_of_a_transposed_tensor_has_eagers_strides(training, tracks):
    norm = nn.BatchNorm1d(3, track_running_stats=tracks).train(training)
    assert_right(norm, interpreted(norm), torch.randn(2, 4, 3).mT)
