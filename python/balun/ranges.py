"""The range of each variable size over which a traced graph holds.

Tracing leaves guards, such as ``tokens <= 512`` or ``(height - 1) // 8 != 0``. PyTorch refuses any
that it cannot prove of a whole range. Here they are evaluated, outwards from the example's sizes.
"""

import random
from bisect import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from balun._core import Unsupported

NO_LIMIT = 2**63 - 1
SCANNED = 4096  # Sizes that are each tried, on either side of the example's.
Sizes = dict[str, int]


class Guards:
    def __init__(self, traced: list[tuple[Dim, Any]]) -> None:
        """``traced`` pairs each variable axis with the SymInt that it was traced as."""
        self.example: Sizes = {}
        self.names: dict[Any, str] = {}
        for dim, size in traced:
            name, symbol = dim.__name__, getattr(getattr(size, "node", None), "expr", None)
            if (
                symbol is None
                or not symbol.is_Symbol
                or self.names.setdefault(symbol, name) != name
            ):
                raise Unsupported(f"the model fixes the size {name}, or ties it to another")
            if self.example.setdefault(name, size.node.hint) != size.node.hint:
                raise ValueError(f"the examples have two values for the size {name}")
        known = traced[0][1].node.shape_env
        conditions = [known.replace(guard.expr) for guard in known.guards]
        for symbol in self.names:
            bounds = known.var_to_range[symbol]
            conditions += [symbol >= bounds.lower, symbol <= min(bounds.upper, NO_LIMIT)]
        self.compiled = [
            (condition, compile(PythonPrinter().doprint(condition), "guard", "eval"))
            for condition in dict.fromkeys(conditions)
            if condition.free_symbols and condition.free_symbols <= self.names.keys()
        ]

    def broken(self, changes: Sizes) -> Any:
        """A guard that fails at these sizes, if any. Tracing takes 1 to behave as 2 does."""
        sizes = self.example | changes
        values = {symbol.name: max(sizes[name], 2) for symbol, name in self.names.items()}
        for condition, code in self.compiled:
            if not eval(code, dict(SYMPY_INTERP), values):
                return condition
        return None

    def refusal(self, sizes: Sizes) -> Unsupported:
        named = {symbol: sympy.Symbol(name) for symbol, name in self.names.items()}
        condition = PythonPrinter().doprint(self.broken(sizes).xreplace(named))
        return Unsupported(
            f"the traced model holds only where {condition}, so it cannot be exported for {sizes}"
        )

    def last_good(self, name: str, values: Iterable[int]) -> int:
        good = self.example[name]
        for value in values:
            if isinstance(condition := self.broken({name: value}), sympy.Eq):
                raise self.refusal({name: value})
            if condition is not None:
                between = range(good, value, 1 if value > good else -1)
                count = bisect(between, False, key=lambda n: self.broken({name: n}) is not None)
                return between[count - 1]
            good = value
        return good


def outwards(start: int, end: int) -> Iterator[int]:
    sign, distance = 1 if end > start else -1, 1
    while distance < abs(end - start):
        yield start + sign * distance
        distance += 1 if distance < SCANNED else distance + 1
    yield end


def allowed_ranges(traced: list[tuple[Dim, Any]]) -> dict[str, tuple[int, int]]:
    """Narrows the ends that the caller left open, and refuses to narrow any other."""
    if not traced:
        return {}
    guards, ranges = Guards(traced), {}
    for name, dim in {dim.__name__: dim for dim, _ in traced}.items():
        asked = max(dim.min, 1), int(min(dim.max, NO_LIMIT))
        least, most = (guards.last_good(name, outwards(guards.example[name], end)) for end in asked)
        if least > asked[0] > 1:
            raise guards.refusal({name: least - 1})
        if most < asked[1] < NO_LIMIT:
            raise guards.refusal({name: most + 1})
        ranges[name] = least, NO_LIMIT if most > 2**40 and asked[1] == NO_LIMIT else most
    # Guards may also tie sizes together.
    draw = random.Random(0)
    for _ in range(SCANNED * (len(ranges) > 1)):
        reach = 2 ** draw.randrange(2, 16)
        sizes = {name: draw.randint(a, min(b, a + reach)) for name, (a, b) in ranges.items()}
        if guards.broken(sizes) is not None:
            raise guards.refusal(sizes)
    return ranges
