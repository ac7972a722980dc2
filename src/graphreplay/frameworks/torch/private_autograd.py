"""The private calls into PyTorch's autograd engine and its activation checkpoints."""

import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from graphreplay.backend import Checkpoint

_C: Any = torch._C

set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
swap_tensors: Callable[[torch.Tensor, torch.Tensor], None] = _C._swap_tensor_impl
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
gradient_hooks: Callable[[torch.Tensor], Any] = operator.attrgetter("_backward_hooks")
backward_retains_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
backward_id: Callable[[], int] = _C._current_graph_task_id
# False in a pass that was given `inputs`, as that of `autograd.grad` is.
backward_reaches_all: Callable[[], bool] = torch.autograd._is_checkpoint_valid
saved_tensor_hooks: Callable[[], Any] = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
PUSH_SAVED_TENSOR_HOOKS = "_push_saved_tensors_default_hooks"
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
BACKWARD_TRIGGER = "_execution_engine"  # named by the code that starts every backward pass


class BackwardRequest(NamedTuple):
    roots: Sequence[Any]
    retains_graph: bool
    inputs: Sequence[Any]
    accumulates: bool


def backward_request(frame: FrameType) -> BackwardRequest | None:
    """For a frame that is calling the autograd engine. None if it is not PyTorch's own."""
    if frame.f_code is not torch.autograd.graph._engine_run_backward.__code__:
        return None
    variables = frame.f_locals
    _, retains_graph, _, inputs, *_ = variables["args"]
    return BackwardRequest(variables["t_outputs"], retains_graph, inputs, variables["kwargs"]["accumulate_grad"])


def run_backward(roots: Any, gradients: Any, wanted: Any, create_graph: bool) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad` that retains the graph, with no Python that an observer would take for the user's."""
    engine: Any = torch.autograd.Variable._execution_engine
    return engine.run_backward(roots, gradients, True, create_graph, wanted, True, False)  # type: ignore[no-any-return]


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """The running pass holds it, and calls it at its end unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def before_node_hooks(function: Any, notice: Callable[[Any], None]) -> None:
    """Call `notice(node)` when a node of this custom function, or a tensor that it made, gets a hook."""

    def noticing(register: Callable[..., Any]) -> Callable[..., Any]:
        def method(node: Any, hook: Any) -> Any:
            notice(node)
            return register(node, hook)

        return method

    for name in ("register_hook", "register_prehook", "_register_hook_dict"):
        setattr(function._backward_cls, name, noticing(getattr(function._backward_cls, name)))


def blank_for(node: Any, slot: int, device: torch.device) -> torch.Tensor:
    """A tensor with no memory to speak of, like the one whose gradient the node takes there."""
    like = node._input_metadata[slot]
    return torch.empty((), dtype=like.dtype, device=device).expand(like.shape)


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_batched(tensor: torch.Tensor) -> bool:
    return bool(_C._functorch.is_legacy_batchedtensor(tensor) or _C._functorch.is_functorch_wrapped_tensor(tensor))


def is_python_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def backward_names(node: Any) -> set[str]:
    """What the backward method of a custom function names."""
    code = is_python_node(node) and getattr(node._forward_cls.backward, "__code__", None)
    return set(code.co_names if code else ())


COMPILED_NODE = "CompiledFunctionBackward"


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without the Python that serves torch.func, which costs time for each argument."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def checkpoint_frame() -> Checkpoint | None:
    """Inside a checkpoint that is not reentrant: its record, and in a recomputation, an object made for that."""
    pack = (saved_tensor_hooks() or [None])[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = inspect.getclosurevars(inspect.unwrap(pack)).nonlocals
    return Checkpoint(cells["frame"], None) if "frame" in cells else Checkpoint(cells["target_frame_ref"](), pack)


def saved_tensor_hooks_kind() -> str | None:
    return saved_tensor_hooks() and ("checkpoint" if checkpoint_frame() else "other")


class CheckpointRun(NamedTuple):
    record: Any  # PyTorch's, which lasts for as long as the checkpoint can be recomputed
    recomputation: Hashable  # tells one from the next, and is None in the first run
    # For a first run: the GPUs whose generators a recomputation rewinds with the CPU's, or None if it rewinds none.
    devices: Sequence[int] | None = None
    is_selective: bool = False


def _is_of_checkpoints(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def is_starting_unseen_checkpoint(frame: FrameType) -> bool:
    """Whether other code, such as a module's hooks, is starting one that `running_checkpoints` will not find."""
    frames = (each for each, _ in traceback.walk_stack(frame) if _is_of_checkpoints(each))
    return any(each.f_code.co_flags & inspect.CO_GENERATOR and not _is_of_checkpoints(each.f_back) for each in frames)


def running_checkpoints() -> Iterator[CheckpointRun]:
    """The activation checkpoints around the caller, from the innermost to the first that is being recomputed."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not torch.autograd.graph._engine_run_backward.__code__:
        name = frame.f_code.co_qualname
        variables = frame.f_locals if _is_of_checkpoints(frame) else {}
        if variables and name in ("CheckpointFunction.backward", "_checkpoint_hook.__init__.<locals>.unpack_hook"):
            yield CheckpointRun(
                variables["frame" if "gid" in variables else "ctx"], variables.get("gid", backward_id())
            )
            return
        if variables and name == "CheckpointFunction.forward":
            record = variables["ctx"]
            yield CheckpointRun(record, None, getattr(record, "fwd_devices", ()) if record.preserve_rng_state else None)
        elif getattr(variables.get("gen"), "gi_frame", None) is not None:
            inner = variables["gen"].gi_frame.f_locals
            devices = inner.get("fwd_devices", ()) if inner["preserve_rng_state"] else None
            is_selective = inner["context_fn"] is not frame.f_globals["noop_context_fn"]
            yield CheckpointRun(inner["new_frame"], None, devices, is_selective)
        frame = frame.f_back
