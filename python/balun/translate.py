"""FX nodes as lines of a Balun program, and the question whether the C library takes one."""

import json
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from balun import _core

DTYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
FORMS: dict[Any, str] = {
    operator.getitem: "{}.{}",
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.floordiv: "{} / {}",
    operator.mod: "{} % {}",
    operator.neg: "0 - {}",
    operator.truediv: "sym_truediv({}, {})",
    operator.pow: "sym_pow({}, {})",
    torch.sym_float: "{} * 1.0",
    torch._sym_sqrt: "sym_sqrt({})",  # type: ignore[attr-defined]
    torch.sym_max: "sym_max({}, {})",
    torch.sym_min: "sym_min({}, {})",
    torch.ops.prims.convert_element_type.default: "convert_element_type({}, {})",
}
# Where and how a result is stored, which the adapter reads from the traced result.
PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}
OURS = ("aten.", "balun.", "prims.fma.")  # How operators that the C library may know begin.
UPDATE = torch.ops.aten.copy_.default
STRIDED_READ = torch.ops.aten.as_strided.default
STRIDED_WRITE = torch.ops.aten.as_strided_scatter.default


class TensorType(NamedTuple):
    """A traced tensor, at the sizes of the call that was traced."""

    dtype: str
    shape: tuple[int, ...]
    device: torch.device


def traced_size(size: Any) -> int:
    if isinstance(size, int):
        return size
    if not isinstance(size, torch.SymInt):
        raise _core.Unsupported(f"it has an operand or result of type {type(size).__name__}")
    if size.node.hint is None:
        raise _core.Unsupported("a size depends on the data")
    return int(size.node.hint)


def traced_type(value: Any) -> TensorType | int:
    if not isinstance(value, torch.Tensor):
        return traced_size(value)
    if value.layout != torch.strided or value.is_nested or value.is_neg():
        raise _core.Unsupported("a tensor is sparse, nested or lazily negated")
    return TensorType(
        literal_dtype(value.dtype), tuple(map(traced_size, value.shape)), value.device
    )


def literal_dtype(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise _core.Unsupported(f"Balun has no element type {dtype}")
    return DTYPES[dtype]


def literal(value: Any, refer: Callable[[fx.Node], str]) -> str:
    if isinstance(value, fx.Node):
        return refer(value)
    if value is None or isinstance(value, int | float):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{', '.join([literal(item, refer) for item in value])}]"
    if isinstance(value, str | torch.dtype):
        return json.dumps(value if isinstance(value, str) else literal_dtype(value))
    raise _core.Unsupported(f"it has an argument of type {type(value).__name__}")


def is_row_major(value: torch.Tensor) -> bool:
    """At every size, with no guard."""
    step = 1
    for size, stride in zip(value.shape[::-1], value.stride()[::-1], strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return False
        step *= size
    return statically_known_true(value.storage_offset() == 0)


def only_reshapes(view: fx.Node) -> bool:
    """Whether as_strided reads all of a fresh tensor in order. Global pools of channels-last images
    use it to choose the strides of axes of size 1."""
    base = view.all_input_nodes[0]
    if not isinstance(base.target, OpOverload) or base.target.is_view:
        return False
    whole, part = base.meta["val"], view.meta["val"]
    if view.target is STRIDED_WRITE:
        part = whole.as_strided(*fx.node.map_arg(view.args[2:], lambda size: size.meta["val"]))
    same_size = statically_known_true(whole.numel() == part.numel())
    return same_size and is_row_major(whole) and is_row_major(part)


def statement(node: fx.Node, name: str, refer: Callable[[fx.Node], str]) -> str:
    """The line that defines ``name`` as ``node``. ``refer`` spells the nodes that it uses."""
    target = node.target
    if target is torch.sym_sum:
        terms = [literal(term, refer) for term in tree_leaves(node.args)]
        return f"{name} = {' + '.join(terms)}"
    if target not in FORMS and not (
        isinstance(target, OpOverload) and str(target).startswith(OURS)
    ):
        raise _core.Unsupported("it is not an ATen operator")
    arguments = [literal(argument, refer) for argument in node.args]
    if target is UPDATE:
        return f"update {arguments[0]} = {arguments[1]}"
    if target is STRIDED_READ and only_reshapes(node):
        return f"{name} = view({arguments[0]}, {arguments[1]})"
    if target is STRIDED_WRITE and only_reshapes(node) and node.meta["val"].dim() == 1:
        return f"{name} = copy({arguments[0]}, view({arguments[1]}, [-1]))"
    if target in FORMS:
        return f"{name} = {FORMS[target].format(*arguments)}"
    for keyword, value in node.kwargs.items():
        if keyword not in PLACEMENT:
            arguments.append(f"{keyword}={literal(value, refer)}")
    return f"{name} = {target.__name__.partition('.')[0]}({', '.join(arguments)})"  # type: ignore[union-attr]


@lru_cache(maxsize=4096)
def inferred(text: str, device: str) -> list[tuple[str, tuple[int, ...]]]:
    return _core.infer(text, device, {})


class Prober:
    """Asks the C library to lower nodes one by one, and compares its types with PyTorch's."""

    def __init__(self) -> None:
        self.types: dict[fx.Node, TensorType | int] = {}
        self.reals: dict[fx.Node, float] = {}  # Those that a program can work out from its sizes.

    def type_of(self, node: fx.Node) -> TensorType | int:
        if node not in self.types:
            self.types[node] = traced_type(node.meta.get("val"))
        return self.types[node]

    def device_for(self, node: fx.Node) -> torch.device:
        """Where Balun would run the node. Raises Unsupported with the reason if it would not."""
        lines = ["balun 1"]
        names: dict[fx.Node, str] = {}

        def refer(operand: fx.Node) -> str:
            if operand in self.reals:
                return str(self.reals[operand])
            traced = self.type_of(operand)
            if isinstance(traced, int):
                return str(traced)
            if operand not in names:
                names[operand] = f"x{len(names)}"
                lines.append(f"input {names[operand]}: {traced.dtype}{list(traced.shape)}")
            return names[operand]

        lines.append(statement(node, "y", refer))
        is_real = node.target in FORMS and isinstance(node.meta.get("val"), torch.SymFloat)
        results = {} if is_real else {"y": node}
        if node.target is UPDATE:
            results = {}
            read_later = any(user.op != "output" for user in node.users)
            if read_later or node.all_input_nodes[0].op != "placeholder":
                raise _core.Unsupported("it is not the final write to an input")
        elif isinstance(node.meta.get("val"), list | tuple):
            if any(user.target is not operator.getitem for user in node.users):
                raise _core.Unsupported("its results are used as a whole")
            results = {f"y.{user.args[1]}": user for user in node.users}
        types = {name: self.type_of(result) for name, result in results.items()}
        tensors = {name: t for name, t in types.items() if isinstance(t, TensorType)}
        lines += [f"output {name}" for name in tensors]

        devices = {t.device for t in tensors.values()} | {self.types[x].device for x in names}  # type: ignore[union-attr]
        device = devices.pop() if devices else torch.device("cpu")
        if devices or device.type not in ("cpu", "cuda") or node.kwargs.get("pin_memory"):
            raise _core.Unsupported("its tensors are not all on the CPU or all on one CUDA device")
        try:
            found = inferred("\n".join(lines), device.type)
        except (_core.Invalid, _core.Unsupported) as error:
            raise _core.Unsupported(str(error).partition(": ")[2]) from None
        expected = [t[:2] for t in tensors.values()]
        if found != expected:
            raise _core.Unsupported(f"Balun would give {found} where PyTorch gives {expected}")
        if is_real:
            self.reals[node] = float(node.meta["val"].node.hint)
        return device
