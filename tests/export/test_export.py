"""balun.export and balun.load: what can be exported, and that it gives eager's answers."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map

import balun
from balun.tools.cli import main


def assert_like(actual, expected):
    tensors = tree_map(lambda x: x if x is None else torch.from_numpy(x), actual)
    torch.testing.assert_close(tensors, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def round_trip(tmp_path, no_compiler):
    def export_and_load(model, inputs, **options):
        balun.export(model, inputs, tmp_path / "model.balun", **{"threads": 2, **options})
        no_compiler()
        return balun.load(tmp_path / "model.balun")

    return export_and_load


def test_convolutional_network(round_trip):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(200, 5))
    model(torch.randn(4, 3, 10, 10))  # Gives the norm some statistics.
    model.eval().to(memory_format=torch.channels_last)
    loaded = round_trip(model, torch.randn(2, 3, 10, 10))
    assert loaded.inputs == [("input", "f32", (2, 3, 10, 10), False)]
    x = torch.randn(2, 3, 10, 10)
    assert_like(loaded(x.numpy()), model(x))


def test_sizes_that_export_never_tried(round_trip):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(50, 16), nn.Parameter(torch.randn(3000, 16))
            self.mix = nn.Linear(16, 16)

        def forward(self, ids):
            x = self.words(ids) + self.places[: ids.shape[1]]
            return self.mix(x).softmax(-1).mean(1)

    model = Encoder().requires_grad_(False)
    loaded = round_trip(model, torch.zeros(1, 5, dtype=torch.int64), axes={0: "n", 1: "tokens"})
    assert loaded.sizes["n"] == (1, None) and loaded.sizes["tokens"][1] in (2999, 3000)
    assert loaded.outputs == [("output0", "f32", (None, 16), False)]
    shapes = [(1, 1), (1, 2999), (977, 1)]
    shapes += zip(*(2 ** (torch.rand(2, 100) * 8)).int().tolist(), strict=True)
    for shape in shapes:
        ids = torch.randint(50, shape)
        assert_like(loaded(ids), model(ids))
    with pytest.raises(balun.Invalid, match=r"is i64\[1, 3001\].*\[n, tokens\] with tokens from 1"):
        loaded(np.zeros((1, 3001), np.int64))
    with pytest.raises(IndexError):
        loaded(np.full((1, 3), 50))


def test_ranges_are_narrowed_to_where_the_trace_holds(round_trip):
    def differences(x):
        return x[1:] - x[:-1] if x.shape[0] < 20 else x

    loaded, x = round_trip(differences, torch.ones(1), axes={0: "n"}), torch.randn(19)
    assert loaded.sizes == {"n": (3, 19)}
    assert_like(loaded(x), differences(x))


@pytest.mark.parametrize(
    ("model", "axes", "words"),
    [
        (nn.Linear(8, 2), {1: "n"}, "fixes the size n"),
        (lambda x: x.view(3, -1, 2), {1: "n"}, "holds only where .*%"),
        (lambda x: x if x.shape[1] < 9000 else -x, {1: Dim("n", max=10**6)}, "'n': 9000"),
        (lambda x: x if x.shape[0] < x.shape[1] else -x, {0: "m", 1: "n"}, "holds only where"),
    ],
)
def test_sizes_that_cannot_vary(model, axes, words, tmp_path):
    with pytest.raises(balun.Unsupported, match=words):
        balun.export(model, torch.ones(3, 8), tmp_path / "model", axes=axes)


def test_nested_arguments_and_results(round_trip):
    def model(pair, scale, *, named):
        total = (pair[0] + pair[1]) * scale
        return {"total": total, "parts": (named["b"], None, total.T), "same": total}

    a, b, c = torch.randn(3, 2, 4)
    options = {"kwargs": {"named": {"a": a, "b": c}}, "axes": {0: Dim("rows", min=1, max=3)}}
    loaded = round_trip(model, ([a, a], 3), **options)
    assert [port.name for port in loaded.inputs] == ["pair_0", "pair_1", "named_a", "named_b"]
    assert [port.name for port in loaded.outputs] == ["total", "parts_0", "parts_2", "same"]
    named = {"b": c, "a": a}
    assert_like(loaded(named=named, pair=(a, b)), model((a, b), 3, named=named))
    with pytest.raises(balun.Invalid, match=r"pair_1.* with rows = 2 as before"):
        loaded((a, b[:1]), named)
    with pytest.raises(TypeError, match="pair, named"):
        loaded((a, b), 3, named)


def test_state_and_updated_inputs(round_trip):
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            self.total = self.total + x.sum(0)
            x.mul_(2)
            return self.norm(x) + self.total, self.norm.running_mean.clone()

    model = Tally()
    with pytest.warns(UserWarning, match="training mode"):
        loaded = round_trip(model.forward, torch.randn(4, 3))
    assert model.total.tolist() == [1, 1, 1] and loaded.inputs[0].updated
    for x in torch.randn(3, 4, 3):
        mine = x.numpy().copy()
        assert_like((loaded(mine), mine), (model(x), x))
    with pytest.raises(balun.Invalid, match="row-major and writable"):
        loaded(np.zeros((3, 4), np.float32).T)


def test_tied_and_unused_weights_take_no_room(round_trip, tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.unused = nn.Embedding(1000, 8), nn.Linear(100, 100)
            self.head = nn.Linear(8, 1000, bias=False)
            self.head.weight = self.words.weight

        def forward(self, ids):
            return self.head(self.words(ids) * torch.tensor([1.0, 2] * 4))

    model, ids = Tied(), torch.tensor([3, 999])
    assert_like(round_trip(model, ids)(ids), model(ids))
    assert (tmp_path / "model.balun/weights.safetensors").stat().st_size < 33_000


def test_recurrent_layers(round_trip):
    model, x = nn.LSTM(4, 8), torch.randn(5, 2, 4)
    assert_like(round_trip(model, x)(x), model(x))


def test_bfloat16_comes_back_as_float32(round_trip, run, tmp_path):
    x = torch.randn(5, dtype=torch.bfloat16)
    assert_like(round_trip(torch.neg, x)(x), -x.float())
    raw = x.view(torch.int16).numpy().view("V2")
    assert_like(run(tmp_path / "model.balun", raw), [-x.float()])


def test_any_layout_and_the_callers_outputs(exported, network):
    loaded, x = balun.load(exported), torch.randn(6, 8).T[::2]
    for value in (x, x.numpy(), x.numpy().astype(">f4"), np.asfortranarray(x.numpy())):
        assert_like(loaded(value), network(x))
    y = torch.empty(4, 3)
    loaded.run([x], [y])
    assert_like(y.numpy(), network(x))
    with pytest.raises(balun.Invalid, match=r"is f32\[3, 4\], but the model gives f32\[4, 3\]"):
        loaded.run([x], [torch.empty(3, 4)])
    with pytest.raises(balun.Invalid, match=r"is f64\[4, 6\], but the model takes f32\[4, 6\]"):
        loaded(x.double())
    inputs = torch.randn(64, 4, 6)
    with ThreadPoolExecutor(4) as pool:
        assert_like(np.stack(list(pool.map(loaded, inputs))), network(inputs))


def test_loading_needs_no_torch(exported):
    program = f"""
import sys, balun, numpy
assert balun.load({str(exported)!r})(numpy.ones((4, 6), "f")).shape == (4, 3)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: torch.linalg.inv(x), "aten.linalg_inv_ex"),
        (nn.Dropout(), r"random numbers. Was model.eval\(\) called"),
        (lambda x: x[x > 0], "aten.index.Tensor"),
        (lambda x: (x, 3), r"result\[1\] is of type int"),
    ],
)
def test_failure_names_the_operator_and_keeps_the_earlier_model(model, words, exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "model.balun")
    with pytest.raises(balun.Unsupported, match=words):
        balun.export(model, torch.randn(3, 3), folder)
    assert os.listdir(tmp_path) == ["model.balun"]
    assert balun.load(folder).inputs[0].shape == (4, 6)


def test_only_a_model_is_replaced_and_only_by_a_whole_one(exported, tmp_path, no_compiler):
    folder, x = shutil.copytree(exported, tmp_path / "model.balun"), torch.ones(7)
    earlier = balun.load(folder)
    (folder / "labels.txt").touch()
    with pytest.raises(balun.Invalid, match=r"holds 'labels\.txt'"):
        balun.export(torch.neg, x, folder)
    with pytest.raises(balun.Invalid, match="is not a folder"):
        balun.export(torch.neg, x, folder / "labels.txt")
    (folder / "labels.txt").unlink()
    with pytest.raises(balun.Invalid, match="'pentium' is unknown"):
        balun.export(torch.neg, x, folder, target="pentium")
    balun.export(torch.neg, x, f"{folder}/", threads=1)
    no_compiler()
    with pytest.raises(balun.Error, match="C compiler"):
        balun.export(torch.exp, x, folder)
    assert os.listdir(tmp_path) == ["model.balun"]
    assert_like(balun.load(folder)(x), -x)
    assert earlier(np.ones((4, 6), "f")).shape == (4, 3)


def test_more_cores_need_no_compiler(tmp_path, no_compiler, run, build):
    model, x = nn.Linear(256, 256).requires_grad_(False), torch.randn(600, 256)
    balun.export(model, x, tmp_path / "model")
    no_compiler()
    for threads, shipped in ((3, (3, 4)), (64, (64,)), (200, (64, os.cpu_count()))):
        flags = ["--threads", str(threads)]
        assert_like(run(tmp_path / "model", x, flags=flags), [model(x)])
        command = [build / "bin/balun-run", tmp_path / "model", *flags]
        assert int(subprocess.check_output(command).split()[-2]) in shipped


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="no qemu-user")
def test_no_instruction_that_the_processor_lacks(network, tmp_path, no_compiler, run):
    x, folder = torch.randn(4, 6), tmp_path / "model"
    balun.export(network, x, folder, target=["x86-64-v4", "x86-64-v3"], threads=1)
    old, recent = ["qemu-x86_64", "-cpu", "Nehalem"], ["qemu-x86_64", "-cpu", "Haswell"]
    assert_like(run(folder, x, before=old), [network(x)])
    no_compiler()
    assert_like(run(folder, x, before=recent), [network(x)])
    for processor in (old, [*recent[:2], "Haswell,-f16c"]):
        said = run(folder, x, before=processor, fails=True)
        assert "no kernels to use on x86-64; those for x86-64-v3" in said and "C compiler" in said
    shutil.rmtree(folder / "kernels/x86-64-v3")
    (folder / "kernels/x86-64-v4").rename(folder / "kernels/x86-64-v3")
    assert "no kernels to use" in run(folder, x, before=recent, fails=True)


def test_gpu_targets_in_the_simulator(network, build, tmp_path, monkeypatch, no_compiler, run):
    simulator = str(build / "tests/simulator/libbalun_simulator.so")
    x, folder = torch.randn(4, 6), tmp_path / "model"
    monkeypatch.setenv("BALUN_NVRTC", simulator)
    balun.export(network, x, folder, target=["sm_80", "sm_90a"])
    no_compiler()
    monkeypatch.setenv("BALUN_CUDA_DRIVER", simulator)
    flags = ["--device", "cuda:1"]
    for capability in (80, 86, 90):
        monkeypatch.setenv("BALUN_SIMULATOR", f"capability={capability}")
        assert_like(run(folder, x, flags=flags), [network(x)])
    monkeypatch.setenv("BALUN_SIMULATOR", "capability=120")
    said = run(folder, x, flags=flags, fails=True)
    assert "no kernels to use on sm_120" in said and "NVRTC" in said


def test_nvrtc_needs_no_device(network, tmp_path):
    try:
        balun.export(network, torch.randn(4, 6), tmp_path / "model", target="sm_90a")
    except balun.Error as error:
        if "cannot load NVRTC" in str(error) and "BALUN_TEST_NEEDS_NVRTC" not in os.environ:
            pytest.skip("no NVRTC")
        raise
    cubins = list((tmp_path / "model/kernels/sm_90a").glob("*.cubin"))
    assert cubins and all(file.read_bytes()[18:20] == b"\xbe\0" for file in cubins)  # EM_CUDA


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_on_a_gpu(tmp_path, no_compiler):
    model, x = nn.Linear(64, 32).cuda().requires_grad_(False), torch.randn(8, 64, device="cuda")
    balun.export(model, x, tmp_path / "model")
    no_compiler()
    loaded, y = balun.load(tmp_path / "model", "cuda"), x.new_empty(8, 32)
    loaded.run([x], [y], torch.cuda.current_stream().cuda_stream)
    assert_like([y.cpu().numpy(), loaded(x.cpu())], [model(x).cpu()] * 2)


def test_command(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import torch\nModel = torch.nn.Linear\n"
        "get_init_inputs = lambda: [6, 3]\nget_inputs = lambda: [torch.randn(1, 6)]\n"
    )
    model, x = nn.Linear(6, 3), torch.randn(2, 6)
    torch.save(model.state_dict(), tmp_path / "net.pt")
    command = ["export", str(tmp_path / "net.py"), "-o", str(tmp_path / "net"), "--threads", "1"]
    assert main([*command, "--weights", str(tmp_path / "net.pt"), "--axis", "0=batch:3"]) == 0
    assert_like(balun.load(tmp_path / "net")(x), model(x))
    assert main([*command, "--axis", "x:0=batch"]) == 2
    assert "none of ['input']" in capsys.readouterr().err
    assert main([*command, "--axis", "1=width"]) == 2
    assert "width" in capsys.readouterr().err
