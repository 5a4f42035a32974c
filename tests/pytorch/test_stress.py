"""Each stress case must show the same tensors under Balun as in eager PyTorch."""

import pytest
import stress_cases
import torch

import balun

CASES = {name[5:]: case for name, case in vars(stress_cases).items() if name.startswith("case_")}

# What may run in PyTorch. Everything else must be compiled, or the case would prove nothing.
FALLBACKS = {
    "overlapping_arguments": {
        "graph",
        "aten.as_strided.default",
        "aten.as_strided_scatter.default",
    },
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    case = CASES[name]
    expected = case(lambda f: f, device)
    torch.manual_seed(0)
    with balun.record() as recording:
        actual = case(lambda f: torch.compile(f, backend="balun"), device)
    assert recording.segments
    assert {f.operator for f in recording.fallbacks} <= FALLBACKS.get(name, set())
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        rtol = atol = 0.0
        if want.is_floating_point():
            default = 2e-2 if want.element_size() == 2 else 1e-4
            rtol, atol = getattr(case, "tolerance", (default, default))
        torch.testing.assert_close(
            got,
            want,
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda m, i=index: f"tensor {i}: {m}",
        )
