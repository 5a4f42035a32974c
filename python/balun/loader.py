"""``balun.load``: runs a saved model on NumPy arrays or DLPack tensors. It never imports torch."""

import json
import os
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from balun import _core

# NumPy has no bfloat16. Two raw bytes are how it sees the one of ml_dtypes.
NUMPY_CODES = {
    "bool": "|b1", "u8": "|u1", "i8": "|i1", "i16": "<i2", "i32": "<i4", "i64": "<i8",
    "f16": "<f2", "bf16": "|V2", "f32": "<f4", "f64": "<f8",
}  # fmt: skip
DTYPES = {code[1:]: name for name, code in NUMPY_CODES.items()}
DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 4: "V", 5: "c", 6: "b"}
DLPACK_CUDA, DLPACK_HOST = 2, (1, 3)  # The latter is pinned memory.


class Port(NamedTuple):
    """An input or output. An axis that varies has its size's name, or in an output None."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    updated: bool


class Buffer(NamedTuple):
    """python/extension/model.c reads these by position."""

    address: int
    bytes: int
    dtype: str
    shape: tuple[int, ...]
    on_device: bool
    owner: object


def as_array(value: Any, stream: int) -> tuple[np.ndarray[Any, Any], bool]:
    """A view of a tensor, and whether it is on a GPU. If so, its elements must not be touched."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value), False
    device = value.__dlpack_device__()[0]
    if device != DLPACK_CUDA and device not in DLPACK_HOST:
        raise _core.Invalid("a tensor is neither in the host's memory nor on a CUDA device")
    # DLPack numbers the default stream 1.
    capsule = value.__dlpack__(stream=stream or 1) if device == DLPACK_CUDA else value.__dlpack__()
    address, kind, size, shape, strides = _core.borrow(capsule)
    if kind not in DLPACK_KINDS:
        raise _core.Invalid("a tensor has an element type that Balun lacks")
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"<{DLPACK_KINDS[kind]}{size}",
        "shape": shape,
        "strides": strides and tuple(stride * size for stride in strides),
    }
    view = np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule))
    return view, device == DLPACK_CUDA


def buffer_of(value: Any, port: Port, written: bool, stream: int) -> Buffer:
    array, on_device = as_array(value, stream)
    flags = array.flags
    plain = flags.c_contiguous and flags.aligned and array.dtype.isnative
    if (written and not flags.writeable) or (not plain and (written or on_device)):
        raise _core.Invalid(f"{port.name} must be row-major{' and writable' * written}")
    if not plain:
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    dtype = DTYPES.get(array.dtype.str[1:]) or array.dtype.name
    return Buffer(array.ctypes.data, array.nbytes, dtype, array.shape, on_device, array)


def widened(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if array.dtype.kind != "V":
        return array
    bits = array.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def nested(leaves: list[tuple[list[Any], Any]]) -> Any:
    """Tuples and dictionaries in which each path leads to its value."""
    if not leaves or not leaves[0][0]:
        return leaves[0][1] if leaves else None
    branches: dict[Any, list[tuple[list[Any], Any]]] = {}
    for path, value in leaves:
        branches.setdefault(path[0], []).append((path[1:], value))
    if all(isinstance(key, int) and key >= 0 for key in branches):
        return tuple(nested(branches.get(index, [])) for index in range(max(branches) + 1))
    return {key: nested(branch) for key, branch in branches.items()}


class Model:
    """A loaded model. Threads may call it at once."""

    def __init__(self, path: str | os.PathLike[str], device: str, recompile: bool) -> None:
        cuda = re.fullmatch(r"cuda(?::(\d{1,4}))?", device)
        if not cuda and device != "cpu":
            raise ValueError(f"the device must be cpu, cuda or cuda:N, not {device!r}")
        self._handle, inputs, outputs, sizes, metadata, self.kernels = _core.load(
            os.fsencode(path), bool(cuda), int((cuda and cuda[1]) or 0), recompile
        )
        self.inputs = [Port(*port) for port in inputs]
        self.outputs = [Port(*port) for port in outputs]
        self.sizes = {name: (least, most) for name, least, most in sizes}
        # A model that was saved from C does not say how its tensors nest.
        paths = json.loads(metadata)
        if not isinstance(paths, dict) or paths.keys() != {"arguments", "results"}:
            results = [[i] for i in range(len(outputs))] if len(outputs) != 1 else [[]]
            paths = {"arguments": [[port.name] for port in self.inputs], "results": results}
        self._arguments, self._results = paths["arguments"], paths["results"]
        self._parameters = list(dict.fromkeys(path[0] for path in self._arguments))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the exported model's tensor arguments, and gives its results as NumPy arrays."""
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(given) or given.keys() != set(self._parameters):
            raise TypeError(f"the model takes exactly the arguments {', '.join(self._parameters)}")
        values = []
        for path in self._arguments:
            value: Any = given
            for key in path:
                is_field = isinstance(key, str) and not hasattr(value, "keys")
                value = getattr(value, key) if is_field else value[key]
            values.append(value)
        inputs = self._buffers(values, self.inputs, 0)
        types = _core.run_model(self._handle, inputs, None, 0)
        arrays = [np.empty(shape, NUMPY_CODES[dtype]) for dtype, shape in types]
        _core.run_model(self._handle, inputs, self._buffers(arrays, self.outputs, 0), 0)
        return nested(list(zip(self._results, map(widened, arrays), strict=True)))

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int = 0) -> None:
        """Fills the caller's outputs. With all tensors on the GPU it only enqueues the work."""
        read = self._buffers(inputs, self.inputs, stream)
        written = self._buffers(outputs, self.outputs, stream)
        types = _core.run_model(self._handle, read, None, 0)
        for port, buffer, (dtype, shape) in zip(self.outputs, written, types, strict=True):
            if (buffer.dtype, buffer.shape) != (dtype, shape):
                raise _core.Invalid(
                    f"{port.name} is {buffer.dtype}{list(buffer.shape)}, "
                    f"but the model gives {dtype}{list(shape)}"
                )
        _core.run_model(self._handle, read, written, stream)

    def _buffers(self, values: Sequence[Any], ports: list[Port], stream: int) -> list[Buffer]:
        if len(values) != len(ports):
            raise TypeError(f"expected a tensor for each of {[port.name for port in ports]}")
        return [
            buffer_of(value, port, port.updated or ports is self.outputs, stream)
            for value, port in zip(values, ports, strict=True)
        ]
