"""What only a GPU can show: streams, graphs, devices and the tensor cores' precision."""

import subprocess
import sys

import pytest
import torch

import balun
from balun.tools.correctness import assert_right

pytestmark = pytest.mark.cuda

BUSY_CYCLES = 500_000_000  # About a quarter of a second.


def few_kernels(x):
    return (x @ x).tanh().cumsum(1)


def many_kernels(x):
    for step in range(10):
        x = (x * (step + 2)).softmax(step % 2)
    return x


@pytest.fixture(params=[few_kernels, many_kernels])
def pair(request, cuda):
    """A function and its compiled form, already warm. The second is replayed as a graph."""
    compiled = torch.compile(request.param, backend="balun", options={"strict": True})
    with balun.record() as recording:
        compiled(torch.rand(96, 96, device=cuda))
    launches = sum(len(kernel["launches"]) for kernel in recording.segments[0].report["kernels"])
    assert (launches >= 8) == (request.param is many_kernels)
    return request.param, compiled


def test_outputs_stay_the_callers(pair):
    function, compiled = pair
    inputs = [torch.randn(96, 96, device="cuda") for _ in range(5)]
    outputs = [compiled(x) for x in inputs]
    for x, output in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(output, function(x), rtol=1e-4, atol=1e-4)


def test_work_waits_its_turn_on_another_stream_and_the_host_does_not(pair):
    function, compiled = pair
    stream, x = torch.cuda.Stream(), torch.zeros(96, 96, device="cuda")
    later = torch.rand_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        compiled(x)  # Lets the allocator set memory aside for this stream.
        torch.cuda._sleep(BUSY_CYCLES)
        slept = stream.record_event()
        x.copy_(later)
        output = compiled(x)
        assert not slept.query()
    stream.synchronize()
    torch.testing.assert_close(output, function(later), rtol=1e-4, atol=1e-4)


def test_inside_the_callers_graph_capture(pair):
    function, compiled = pair
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(96, 96, device="cuda")
    with torch.cuda.graph(graph):
        output = compiled(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(output, function(x), rtol=1e-4, atol=1e-4)


def test_on_a_second_device(pair):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    assert_right(*pair, torch.rand(96, 96, device="cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_a_convolution_follows_the_switch_at_each_call(cuda, precision):
    model, x = torch.nn.Conv2d(64, 64, 3).to(cuda), torch.randn(32, 64, 56, 56, device=cuda)
    compiled = torch.compile(model, backend="balun", options={"strict": True})
    with torch.no_grad():
        exact = torch.conv2d(x.double(), model.weight.double(), model.bias.double())
        torch.backends.cudnn.conv.fp32_precision = {"tf32": "ieee", "ieee": "tf32"}[precision]
        compiled(x)
        torch.backends.cudnn.conv.fp32_precision = precision
        error = (compiled(x) - exact).abs().max().item()
    assert (error < 1e-5) == (precision == "ieee")
    assert_right(model, compiled, x)


@pytest.mark.parametrize("size", [48, 300, 2304])
def test_a_matmul_keeps_all_24_bits(cuda, size):
    compiled = torch.compile(torch.mm, backend="balun", options={"strict": True})
    a, identity = torch.randn(2304, size, device=cuda), torch.eye(size, device=cuda)
    assert torch.equal(compiled(a, identity), a)
    assert torch.equal(compiled(identity, a.t()), a.t())


def test_a_long_matmul_is_as_accurate_as_eagers(cuda):
    a, b = torch.rand(2304, 16384, device=cuda), torch.rand(16384, 2304, device=cuda)
    exact = a.double() @ b.double()
    ours = torch.compile(torch.mm, backend="balun", options={"strict": True})(a, b)
    assert (ours - exact).abs().max() <= (a @ b - exact).abs().max()


def test_index_out_of_range_is_a_device_assertion(cuda):
    """In a process of its own, because CUDA is unusable after one."""
    program = """if True:
        import torch
        run = torch.compile(lambda x, i: x[i], backend="balun", options={"strict": True})
        run(torch.ones(4, device="cuda"), torch.tensor([1, 4], device="cuda"))
        torch.cuda.synchronize()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert b"an index is out of range" in done.stderr
    assert b"device-side assert" in done.stderr
