"""Each way of running a model, at its best ordinary settings."""

import io
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

import balun
from balun.tools.correctness import Function
from balun.tools.errors import UsageError
from balun.tools.instance import Instance
from balun.tools.settings import INDUCTOR_MODES, Settings


def start_tracer() -> None:
    """Pay for Dynamo's start-up now, so that it is not in the first contender's compile time."""
    # Contenders share Dynamo's entries for a frame, and past the limit it silently runs eagerly.
    torch._dynamo.config.recompile_limit = 256
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))


def compile_with_balun(model: Function, strict: bool, freeze: bool) -> Function:
    options = {"strict": strict, "freeze": freeze}
    with_balun = partial(torch.compile, backend="balun", dynamic=False, options=options)
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if not any(isinstance(module, torch.nn.RNNBase) for module in modules):
        return with_balun(model)
    # A frame of its own: once a peer has met the layers, Dynamo skips the model's for good.
    compiled = with_balun(lambda *inputs: model(*inputs))

    def with_rnn_allowed(*inputs: Any) -> Any:
        """The switch holds for the whole process, and the peers keep their usual settings."""
        before = torch._dynamo.config.allow_rnn
        balun.allow_rnn()
        try:
            return compiled(*inputs)
        finally:
            balun.allow_rnn(before)

    return with_rnn_allowed


def make_contender(name: str, instance: Instance, settings: Settings, *, random: bool) -> Function:
    if name == "eager":
        return instance.model
    if name == "balun":
        return compile_with_balun(instance.model, settings.strict, settings.freeze)
    if name == "onnxruntime":
        return onnxruntime_session(instance)
    if name != "inductor" and name not in INDUCTOR_MODES:
        return torch.compile(instance.model, backend=name, dynamic=False)
    if instance.device == "cpu":
        from torch._inductor.cpu_vec_isa import pick_vec_isa

        if not pick_vec_isa():
            raise UsageError(
                "Inductor would generate scalar code here; check CXX and its libraries"
            )
    # With random numbers of its own, Inductor's answer could not be checked.
    torch._inductor.config.fallback_random = random
    torch._inductor.config.freezing = settings.freeze
    return torch.compile(instance.model, mode=None if name == "inductor" else name, dynamic=False)


def version_of(name: str) -> str:
    if name == "balun":
        return balun.__version__
    return version(name) if name == "onnxruntime" else str(torch.__version__)


def onnxruntime_session(instance: Instance) -> Function:
    if instance.device != "cpu":
        raise UsageError("ONNX Runtime is a peer on CPU only")
    if not (find_spec("onnxruntime") and find_spec("onnxscript")):
        raise UsageError("ONNX Runtime is missing; run `pip install onnxruntime onnxscript`")

    onnxruntime = import_module("onnxruntime")

    def tensors_of(tree: Any) -> list[torch.Tensor]:
        return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    structure = pytree.tree_structure(instance.model(*instance.inputs))
    names = [f"input{index}" for index in range(len(tensors_of(instance.inputs)))]
    # Only the older exporter keeps batch statistics, and only the newer takes most models.
    trains = any(isinstance(m, _BatchNorm) and m.training for m in instance.model.modules())
    exported: Any = io.BytesIO()
    torch.onnx.export(
        instance.model,
        tuple(instance.inputs),
        exported,
        input_names=names,
        dynamo=not trains,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,
        external_data=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads may spin during a run, but not into the next contender's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    used = {entry.name for entry in session.get_inputs()}

    def run(*inputs: Any) -> Any:
        named = zip(names, tensors_of(inputs), strict=True)
        outputs = session.run(
            None, {name: tensor.numpy() for name, tensor in named if name in used}
        )
        return pytree.tree_unflatten(map(torch.from_numpy, outputs), structure)

    return run
