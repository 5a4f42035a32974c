"""What tracing makes of the operators that the C library lacks, or that it would trace wrongly."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table, get_decompositions
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_flatten, tree_unflatten

aten = torch.ops.aten
MEAN = 1  # ATen's number for that reduction of a loss.

# Operators that the C library lacks, but that PyTorch can spell with ones that it has. Every other
# is kept whole, for the library to lower or decline.
DECOMPOSED = """
    cudnn_batch_norm
    native_group_norm_backward elu_backward hardsigmoid_backward hardswish_backward mish_backward
    softplus_backward glu_backward native_dropout_backward
    mse_loss mse_loss_backward smooth_l1_loss huber_loss huber_loss_backward
    binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss
    pixel_shuffle pixel_unshuffle channel_shuffle rot90 trace addr count_nonzero nansum
    heaviside logit sinc deg2rad rad2deg logaddexp2 special_entr special_xlog1py
    diag_embed dist linalg_cross im2col vdot
    logit_backward binary_cross_entropy_backward _prelu_kernel_backward log_sigmoid_backward
    _fused_rms_norm_backward
"""
DECOMPOSITIONS: Any = get_decompositions([getattr(aten, name) for name in DECOMPOSED.split()])

BATCH_NORM_GRADIENTS = decomposition_table[aten.native_batch_norm_backward.default]


def batch_norm_gradients(slope: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    """From the normalised input. PyTorch's formula squares the inverse deviation, which underflows
    for inputs beyond 1e19."""
    *_, mean, inverse_deviation, training, _, wanted = rest
    of_bias: Tensor | None
    if training:
        wide = torch.promote_types(x.dtype, torch.float32)
        others, each = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
        count = math.prod(x.shape[axis] for axis in others)
        scale, slope = inverse_deviation.to(wide).view(each), slope.to(wide)
        normal = (x.to(wide) - mean.to(wide).view(each)) * scale
        of_weight, of_bias = (slope * normal).sum(others), slope.sum(others)
        rest_of_slope = (
            slope - normal * (of_weight / count).view(each) - (of_bias / count).view(each)
        )
        of_input = rest_of_slope * (scale if weight is None else scale * weight.view(each))
        narrow = (x if weight is None else weight).dtype
        of_weight = of_weight.to(narrow) if wanted[1] else None
        of_bias = of_bias.to(narrow) if wanted[2] else None
    else:
        of_input, of_weight, of_bias = BATCH_NORM_GRADIENTS(slope, x, weight, *rest)
    if x.is_cpu:
        of_input = of_input.contiguous(memory_format=suggest_memory_format(x))
    return of_input.to(x.dtype), of_weight, of_bias


DECOMPOSITIONS[aten.native_batch_norm_backward.default] = batch_norm_gradients


LAYER_NORM_GRADIENTS = decomposition_table[aten.native_layer_norm_backward.default]


def layer_norm_gradients(
    slope: Tensor, x: Tensor, shape: Any, mean: Tensor, scale: Tensor, *rest: Any
) -> Any:
    """PyTorch's formula divides the saved scale by the row's length, which underflows a float16."""
    wide = scale.to(torch.promote_types(scale.dtype, torch.float32))
    return LAYER_NORM_GRADIENTS(slope, x, shape, mean, wide, *rest)


DECOMPOSITIONS[aten.native_layer_norm_backward.default] = layer_norm_gradients


def smooth_l1_gradient(
    slope: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Any:
    """PyTorch's formula takes the sign of a NaN, which is 0."""
    wide = torch.promote_types(torch.result_type(x, target), torch.float32)
    gap = x.to(wide) - target.to(wide)
    steepness = torch.where(gap <= -beta, -1, torch.where(gap >= beta, 1, gap / beta))
    return (slope * (steepness / x.numel() if reduction == MEAN else steepness)).to(x.dtype)


DECOMPOSITIONS[aten.smooth_l1_loss_backward.default] = smooth_l1_gradient


def keep_channels_last(operator: Any, position: int) -> None:
    """Give the first result the layout of one argument, as eager does on the CPU. PyTorch's
    tracing would make it contiguous."""
    usual = DECOMPOSITIONS.get(operator, lambda *_: NotImplemented)

    def decompose(*arguments: Any) -> Any:
        x = arguments[position]
        layout = suggest_memory_format(x)
        if not x.is_cpu or layout == torch.contiguous_format:
            return usual(*arguments)
        x = x.clone(memory_format=torch.contiguous_format)
        results, structure = tree_flatten(
            operator(*arguments[:position], x, *arguments[position + 1 :])
        )
        if results[0] is not None:
            results[0] = results[0].contiguous(memory_format=layout)
        return tree_unflatten(results, structure)

    DECOMPOSITIONS[operator] = decompose


keep_channels_last(aten.native_group_norm.default, 0)
keep_channels_last(aten.native_group_norm_backward.default, 1)
keep_channels_last(aten.channel_shuffle.default, 0)
keep_channels_last(aten.reflection_pad3d.default, 0)
keep_channels_last(aten.replication_pad3d.default, 0)


def batch_norm_layout(x: Tensor) -> torch.memory_format:
    """Eager first asks if the tensor is dense in some layout, which ignores axes of size 1."""
    layouts = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    dense = (layout for layout in layouts if x.is_contiguous(memory_format=layout))
    return next(dense, suggest_memory_format(x))


def in_usual_layout(operator: Any, layout_of: Callable[[Tensor], torch.memory_format]) -> None:
    """Make the first result contiguous or channels-last, as eager does on the CPU. PyTorch's
    tracing would give it any order of axes that the input has."""

    def decompose(x: Tensor, *arguments: Any) -> Any:
        layout = layout_of(x)
        if not x.is_cpu or x.is_contiguous(memory_format=layout):
            return NotImplemented
        return operator(x.contiguous(memory_format=layout), *arguments)

    DECOMPOSITIONS[operator] = decompose


in_usual_layout(aten._native_batch_norm_legit.no_stats, batch_norm_layout)
in_usual_layout(aten._native_batch_norm_legit_functional.default, batch_norm_layout)
in_usual_layout(aten._native_batch_norm_legit_no_training.default, batch_norm_layout)
in_usual_layout(aten.log_sigmoid_forward.default, lambda _: torch.contiguous_format)
in_usual_layout(aten._unsafe_index.Tensor, suggest_memory_format)  # As resizing is traced.


def roll_as_concats(x: Tensor, shifts: list[int], axes: Sequence[int] = ()) -> Any:
    """Eager's on the CPU, which keeps an image channels-last."""
    if not (x.is_cpu and axes and x.numel()) or suggest_memory_format(x) == torch.contiguous_format:
        return NotImplemented
    for shift, axis in zip(shifts, axes, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[axis]], axis)[::-1], axis)
    return x


def fill_of_a_copy(x: Tensor, *rest: Any) -> Any:
    """Eager keeps the order of the axes, and tracing does so only if there are no gaps."""
    copy = x.clone()
    return NotImplemented if copy.stride() == x.stride() else aten.index_fill(copy, *rest)


DECOMPOSITIONS[aten.roll.default] = roll_as_concats
DECOMPOSITIONS[aten.index_fill.int_Scalar] = fill_of_a_copy
DECOMPOSITIONS[aten.index_fill.int_Tensor] = fill_of_a_copy


def pool_of_one_volume(x: Tensor, *rest: Any) -> Any:
    """Eager keeps it channels-last, and tracing does so only for a batch."""
    if x.dim() != 4 or not x.is_cpu or x.is_contiguous() or not x.movedim(0, 3).is_contiguous():
        return NotImplemented
    volume = x.movedim(0, 3)[None].movedim(4, 1)
    return tuple(y.squeeze(0) for y in aten.max_pool3d_with_indices(volume, *rest))


DECOMPOSITIONS[aten.max_pool3d_with_indices.default] = pool_of_one_volume


def contiguous_likelihoods(x: Tensor, target: Tensor, *rest: Any) -> Any:
    """Tracing would give them the layout of the target."""
    if target.is_contiguous():
        return NotImplemented
    return aten.nll_loss2d_forward(x, target.contiguous(), *rest)


DECOMPOSITIONS[aten.nll_loss2d_forward.default] = contiguous_likelihoods


def in_pointwise_layout(operator: Any) -> None:
    """Lay the result out as eager does for any pointwise operator of two tensors. Tracing follows
    the several steps of a formula for it, and can end with another order of axes."""
    usual = DECOMPOSITIONS.get(operator, lambda *_, **__: NotImplemented)

    def decompose(a: Any, b: Any, *rest: Any, **keywords: Any) -> Any:
        if all(x.is_contiguous() for x in (a, b) if torch.is_tensor(x)):
            return usual(a, b, *rest, **keywords)
        dense = [x.contiguous() if torch.is_tensor(x) else x for x in (a, b)]
        result = operator(*dense, *rest, **keywords)
        return aten.copy(torch.empty_like(a == b, dtype=result.dtype), result)

    DECOMPOSITIONS[operator] = decompose


POINTWISE = """
    div.Tensor_mode div.Scalar_mode floor_divide.default logaddexp.default logaddexp2.default
    logical_and.default logical_or.default logical_xor.default heaviside.default xlogy.Tensor
    special_xlog1py.default native_dropout_backward.default
"""
for name in POINTWISE.split():
    in_pointwise_layout(attrgetter(name)(aten))
