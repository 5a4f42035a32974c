"""Runs PyTorch's own samples of its operators through Balun, and judges them by the one rule.

This is a program and no test module because importing the samples changes PyTorch's global state.
Graphs come straight from aot_autograd, since Dynamo would take most of the time and adds nothing.
"""

import argparse
import math
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.aot_autograd import aot_function
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import balun
from balun.decompositions import DECOMPOSITIONS
from balun.options import Options
from balun.partition import compile_graph
from balun.tools.correctness import Reference
from balun.translate import DTYPES

DTYPE_NAMED = {name: dtype for dtype, name in DTYPES.items()}
MANUAL = Path(__file__).parents[2] / "docs/operators.md"
# Results whose contents, or whose sharing of memory, PyTorch leaves unspecified.
UNSPECIFIED = re.compile("empty|resize_|^unsafe_")
PATIENCE = 4  # An operator is given up once this many of its samples had nothing to compile.


def permuted(x):
    """The same values, with their axes in another order in memory, often channels-last."""
    if x.layout != torch.strided or x.dim() < 2:
        return x
    order = torch.randperm(x.dim()).tolist()
    if x.dim() > 2 and torch.rand(()) < 0.5:
        order = [0, *range(2, x.dim()), 1]
    elif order == sorted(order):
        order = [*order[1:], 0]
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def with_special_values(x):
    if x.layout != torch.strided or not x.is_floating_point() or x.numel() < 4:
        return x
    x = x.clone(memory_format=torch.contiguous_format)
    for value in SPECIAL_VALUES[torch.randint(len(SPECIAL_VALUES), ())]:
        x.view(-1)[torch.randint(x.numel(), ())] = value
    return x


SPECIAL_VALUES = [math.inf], [-math.inf], [math.nan], [math.inf, -math.inf, math.nan, 0.0, -0.0]
INPUTS = {"own": lambda x: x, "permuted": permuted, "special": with_special_values}


def as_function(op, sample):
    """The call as a function of its tensors alone, and those."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def call(*tensors):
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        return op(first, *args, **kwargs)

    return call, [leaf for leaf in leaves if torch.is_tensor(leaf)]


def traced(function, compiler, decompositions=None):
    return aot_function(
        function, compiler, decompositions=decompositions, keep_inference_input_mutations=True
    )


def gradients_of(function):
    @torch.enable_grad()
    def gradients(*tensors):
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        results = pytree.tree_leaves(function(*tensors))
        results = [y for y in results if torch.is_tensor(y) and y.requires_grad]
        weights = [(torch.arange(y.numel()) % 7 - 2.5).view(y.shape).to(y) for y in results]
        leaves = [x for x in tensors if x.requires_grad]
        return torch.autograd.grad(results, leaves, weights, materialize_grads=True)

    return gradients


def fault_in(reference, function):
    try:
        return reference.judge(function).reason
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run_sample(function, inputs, options, wrap):
    """What became of the sample, why if it failed, and the operators that Balun compiled."""
    try:
        reference = Reference(wrap(function), inputs)
    except Exception:
        return "beyond PyTorch", "", set()
    with balun.record(sources=True) as recording:
        compiled = traced(function, partial(compile_graph, options), DECOMPOSITIONS)
        fault = fault_in(reference, wrap(compiled))
    if fault and fault_in(reference, wrap(traced(function, boxed_nop))):
        return "changed by tracing", fault, set()  # PyTorch's own run of the graph is not eager's.
    if fault and options.reference:
        # The interpreter holds float32 in double, so it can leave a trace where eager has zeros.
        outcome, _, names = run_sample(function, inputs, Options(), wrap)
        if outcome == "passed":
            return "passed in kernels only", "", names
    programs = "".join(segment.report["program"] for segment in recording.segments)
    outcome = "failed" if fault else "passed" if programs else "not compiled"
    return outcome, fault, set(re.findall(r"(\w+)\(", programs))


def spread(items, count):
    """At most `count` items, evenly spaced."""
    count = min(count or len(items), len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def run_operator(arguments, position):
    op, tally, reached = op_db[position], Counter(), set()
    options = Options(reference=not arguments.kernels)
    if arguments.inputs == "special" and "grid_sampl" in op.name:  # Eager's gradient crashes.
        return tally, reached
    supported = op.supported_dtypes(arguments.device)
    # Float32 first, or an operator that is declined on integers would be given up.
    dtypes = sorted(arguments.dtypes, key=lambda name: name != "f32")
    passes = [(name, lambda f: f) for name in dtypes if DTYPE_NAMED[name] in supported]
    if arguments.gradients and op.supports_autograd and torch.float32 in supported:
        passes.append(("f32", gradients_of))
    for dtype, wrap in passes:
        samples = list(op.sample_inputs(arguments.device, DTYPE_NAMED[dtype]))
        for sample in spread(samples, arguments.samples):
            function, inputs = as_function(op, sample)
            torch.manual_seed(tally.total())
            inputs = list(map(INPUTS[arguments.inputs], inputs))
            outcome, fault, names = run_sample(function, inputs, options, wrap)
            tally[outcome] += 1
            reached |= names
            if outcome == "failed" or (fault and arguments.verbose):
                what = "gradients" if wrap is gradients_of else dtype
                print(f"{op.full_name}, {what}, {outcome}: {fault}\n    {sample.summary()}")
                print(
                    "    strides:",
                    *(x.stride() for x in inputs if x.layout == torch.strided),
                    flush=True,
                )
            if not reached and tally.total() >= PATIENCE * (1 + len(samples) // 16):
                return tally, reached
    return tally, reached


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="only operators whose names match")
    add("--dtypes", nargs="*", choices=DTYPE_NAMED, default=list(DTYPE_NAMED))
    add("--samples", type=int, default=0, help="at most this many for each operator and type")
    add("--gradients", action=argparse.BooleanOptionalAction, default=True, help="in float32")
    add("--inputs", choices=INPUTS, default="own", help="what to do to the samples' tensors")
    add("--verbose", action="store_true", help="also list what tracing alone changes")
    add("--kernels", action="store_true", help="compile kernels instead of interpreting")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    chosen = [
        position
        for position, op in enumerate(op_db)
        if re.search(arguments.pattern, op.full_name) and not UNSPECIFIED.search(op.name)
    ]
    run = partial(run_operator, arguments)
    if arguments.jobs > 1:
        with multiprocessing.get_context("fork").Pool(arguments.jobs) as workers:
            results = workers.map(run, chosen, chunksize=1)
    else:
        results = list(map(run, chosen))
    tally = sum((counts for counts, _ in results), Counter())
    reached = set().union(*(names for _, names in results))
    lowered = set(re.findall(r"^\| `(\w+)` \|", MANUAL.read_text(), re.MULTILINE))
    print("samples:", ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    print(f"operators: {len(lowered & reached)} of the {len(lowered)} that Balun lowers")
    if not arguments.pattern:
        print("not reached:", *sorted(lowered - reached))
    return 1 if tally["failed"] or not tally["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
