"""Every test starts from a fresh Dynamo, and `device` runs it on the CPU and on any GPU."""

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_state():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def cuda():
    """The GPU, with convolutions in full precision so that results can be compared closely."""
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    before = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    yield "cuda"
    torch.backends.cudnn.conv.fp32_precision = before


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
