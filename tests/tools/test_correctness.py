"""The rule passes what is right and, above all, fails what is not."""

import math

import pytest
import torch
from torch import nn

from balun.tools.correctness import Reference, assert_right


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def softmax(x):
    return x.flatten().softmax(0)


def with_element(tensor, index, value):
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (torch.zeros_like, "from float64"),
        (lambda y: y[torch.randperm(len(y))], "from float64"),
        (lambda y: y * 1.001, "from float64"),
        (lambda y: with_element(y, -1, 0), "from float64"),
        (lambda y: with_element(y, -1, math.nan), "NaN and Inf"),
        (lambda y: with_element(y, 0, math.inf), "NaN and Inf"),
        (lambda y: y.double(), "dtype"),
        (lambda y: y[None], "shape"),
        (lambda y: torch.stack([y, y], 1)[:, 0], "strides"),
        (lambda y: (y, y), "number"),
    ],
)
def test_spoiled_outputs_fail(spoil, reason):
    with pytest.raises(AssertionError, match=reason):
        assert_right(softmax, lambda x: spoil(softmax(x)), torch.rand(600, 1000))


def test_kernelbench_passes_the_zeroed_softmax_that_the_rule_fails():
    verdict = Reference(softmax, [torch.rand(100_000)]).judge(torch.zeros_like)
    assert verdict.passes_kernelbench
    assert not verdict.right


def test_float64_runs_only_when_the_first_test_fails():
    verdict = Reference(softmax, [torch.rand(100)]).judge(lambda x: x.exp() / x.exp().sum())
    assert verdict.right
    assert verdict.float64_error is None


def test_being_more_accurate_than_eager_passes():
    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    verdict = Reference(variance, [torch.rand(8, 999) + 100]).judge(lambda x: x.var(1, False))
    assert verdict.right
    assert not verdict.passes_kernelbench
    assert verdict.float64_error < verdict.eager_float64_error


def test_noise_on_the_inputs_excuses_an_ill_conditioned_result():
    x = torch.rand(1000) + 1
    reference = Reference(lambda a, b: a - b, [x, x + 1e-5])
    assert reference.judge(lambda a, b: a * (1 - b / a)).right
    assert not reference.judge(lambda a, b: b - a).right


def test_a_finite_value_needs_float64_to_confirm_it():
    reference = Reference(lambda x: x.exp().log(), [torch.tensor([1.0, 200.0, math.nan])])
    assert reference.judge(torch.clone).right
    assert not reference.judge(lambda x: x.clamp(max=88)).right
    assert not reference.judge(torch.nan_to_num).right


def test_only_a_near_tie_may_change_an_index():
    reference = Reference(torch.argmax, [torch.tensor([0.5, 0.99999994, 1.0, 1.0])])
    verdicts = [reference.judge(lambda x, i=i: torch.tensor(i)).right for i in range(4)]
    assert verdicts == [False, True, True, False]


def test_aliasing_must_match():
    with pytest.raises(AssertionError, match="storage"):
        assert_right(lambda x: x[1:], lambda x: x[1:].clone(), torch.rand(4))


def test_mutations_are_compared_and_undone():
    norm, x = nn.BatchNorm1d(3), torch.rand(5, 3)
    assert_right(norm, norm, x)
    assert norm.num_batches_tracked == 0
    with pytest.raises(AssertionError, match="buffer running_mean"):
        assert_right(norm, lambda x: nn.functional.batch_norm(x, None, None, training=True), x)
    with pytest.raises(AssertionError, match=r"input\[0\]"):
        assert_right(lambda x: x.add_(1) * 2, lambda x: (x + 1) * 2, x)


def test_checksums_catch_a_write_to_a_read_only_input():
    reference = Reference(lambda x: x + 1, [torch.rand(9)], read_only=True)
    assert "overwritten" in reference.judge(lambda x: x.add_(1).clone()).reason


def test_randomness_does_not_make_the_float64_test_vacuous():
    def noisy(x):
        return nn.functional.dropout(x) + torch.randn(x.shape)

    reference = Reference(noisy, [torch.rand(1000)])
    assert reference.judge(noisy).right
    assert not reference.judge(lambda x: noisy(x) + 0.01).right
