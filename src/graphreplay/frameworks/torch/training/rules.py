"""What a capture allows of autograd, and what becomes of results that need gradients."""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn

import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.training.activations import Activations, SavedTensors
from graphreplay.frameworks.torch.training.autograd_graph import (
    AroundBackward,
    RetainedGraph,
    edge_of,
    history_of,
    history_of_pass,
    results_reached,
)
from graphreplay.frameworks.torch.training.differentiable import Differentiable, with_spent_history
from graphreplay.frameworks.torch.training.leaves import PrivateLeaves
from graphreplay.reasons import WHOLE_STEP, refuse
from graphreplay.runtime.executable import Executable
from graphreplay.runtime.hints import CaptureHints, Retry
from graphreplay.runtime.inputs import StaticInputs

_HOOK_SETTERS = {"register_hook", "register_prehook", "_register_hook_dict"}
_FORWARD_TOO = "Run the whole forward pass inside the function, or detach that tensor."


def _refuse(message: str, fix: str | None = None) -> NoReturn:
    raise refuse("gradients", message, fix)


class AutogradRules:
    """A call either accumulates gradients itself, into the real leaves, or builds its history on private ones.

    `reached` grows as the call goes on.
    """

    def __init__(
        self, hints: CaptureHints, arrays: Sequence[Any], inputs: StaticInputs, reached: Sequence[torch.Tensor]
    ) -> None:
        self._hints, self._arrays, self._inputs, self._reached = hints, arrays, inputs, reached
        pairs = enumerate(zip(inputs.arrays, arrays, strict=True))
        self._arguments = {
            id(each): index
            for index, (each, real) in pairs
            if each is not real and getattr(each, "requires_grad", False)
        }
        needs_leaves = not hints.accumulates and (torch.is_grad_enabled() or hints.builds_history)
        self._leaves = PrivateLeaves([*reached, *hints.trained] if needs_leaves else ())
        self.saving = SavedTensors()
        self._first_node = private_autograd.next_node_number()
        self._spent_nodes: set[Any] = set()
        self._has_hooks = self._has_saving_hooks = self.is_backward = self.runs_backward = False
        self._must_be_leaves: set[int] = set()  # arguments, which may have no hooks either
        self._tracked: list[int] = []
        self._views: dict[int, int] = {}  # the position of each one's base
        self.retained: RetainedGraph | None = None

    def begin(self, exits: contextlib.ExitStack) -> None:
        try:
            exits.enter_context(self._leaves)
        except RuntimeError as error:
            _refuse(f"PyTorch holds on to one of its parameters ({error})", WHOLE_STEP)
        if self._hints.keeps_history or self.saving.outer_hooks:
            exits.enter_context(self.saving.hooks())

    @property
    def hides_history(self) -> bool:
        return bool(self._arguments or self._leaves.with_history)

    def before_builtin(self, name: str) -> None:
        self._has_hooks |= name in _HOOK_SETTERS
        self._has_saving_hooks |= name == private_autograd.PUSH_SAVED_TENSOR_HOOKS
        if name == private.FORBID_SAVED_TENSOR_HOOKS:
            self.saving.pause_hooks()

    def before_backward(
        self, request: private_autograd.BackwardRequest | None, is_made_or_given: Callable[[torch.Tensor], bool]
    ) -> set[Any]:
        """Returns the accumulators that the pass will reach. No request stands for that of a `RetainedGraph`."""
        self.runs_backward = True
        if request is None:
            self.is_backward = True
            return set()
        if self.is_backward or self.saving.outer_hooks:
            _refuse("it runs a backward pass inside another, or inside a checkpoint", WHOLE_STEP)
        if request.accumulates and not self._hints.accumulates:
            self._hints.accumulates, self._hints.keeps_history = True, False
            raise Retry
        history = history_of_pass(request.roots)
        leaves = {id(node.variable): node.variable for node in history.accumulators}
        if request.accumulates:
            self._check_older(history.nodes)
            self._check_accumulation(leaves, is_made_or_given)
        else:
            self._require_private(history.nodes, leaves, self._leaves.private)
            self._check_hidden_histories(leaves, request.inputs)
        if not request.retains_graph:
            self._spent_nodes |= history.nodes
        return history.accumulators

    def _check_older(self, nodes: set[Any]) -> None:
        # Each thread counts its nodes by itself.
        known = (each.grad_fn for each in self._reached if id(each) not in self._leaves.with_history)
        if not nodes.isdisjoint(known) or any(private_autograd.node_number(node) < self._first_node for node in nodes):
            _refuse("its backward pass goes on into history from before the call", _FORWARD_TOO)

    def _check_accumulation(
        self, leaves: dict[int, torch.Tensor], is_made_or_given: Callable[[torch.Tensor], bool]
    ) -> None:
        if not leaves.keys().isdisjoint(self._arguments):
            _refuse("its backward pass reaches an argument that needs a gradient", _FORWARD_TOO)
        dense = (each for each in self._reached if each.layout is torch.strided and not each.is_nested)
        storages = set(map(private.storage_id, dense))
        for leaf in leaves.values():
            if not is_made_or_given(leaf) and private.storage_id(leaf) not in storages:
                message = f"it trains a tensor of shape {tuple(leaf.shape)} that is kept where no guard can see it"
                raise refuse("unreachable_tensor", message)

    def _require_private(self, nodes: set[Any], leaves: Container[int], originals: Sequence[torch.Tensor]) -> None:
        """Tensors that the walk found only during the call were not swapped. Nor were those that C++ holds."""
        if any(id(each) in leaves for each in originals):
            _refuse("it uses a parameter that native code holds, as TorchScript does", WHOLE_STEP)
        hints, swapped = self._hints, {id(each) for each in self._leaves.real}
        late = [each for each in self._reached if each.requires_grad and id(each) not in swapped]
        if not hints.accumulates and any(id(each) in leaves or each.grad_fn in nodes for each in late):
            if hints.builds_history and {id(each) for each in hints.trained}.issuperset(map(id, late)):
                _refuse("it uses a kind of parameter that cannot be captured by itself", WHOLE_STEP)
            hints.trained, hints.builds_history = [*hints.trained, *late], True
            raise Retry
        self._check_older(nodes)

    def _check_hidden_histories(self, leaves: dict[int, torch.Tensor], inputs: Sequence[Any]) -> None:
        """A static input or a private leaf hides the real tensor's history and hooks from `autograd.grad`."""
        real = {id(each): each for each in self._leaves.real}
        real |= {identity: self._arrays[index] for identity, index in self._arguments.items()}
        wanted = {id(each) for each in inputs} & {*real, *map(id, self._reached)}
        for identity in leaves.keys() & real.keys():
            if identity in wanted and private_autograd.gradient_hooks(real[identity]):
                _refuse("it takes the gradient of a tensor that has hooks", "Register the hook inside the function.")
            if not wanted - {identity}:
                continue
            if identity in self._leaves.with_history or real[identity].grad_fn is not None:
                _refuse("it takes gradients through a tensor with history from before the call", _FORWARD_TOO)
            if identity in self._arguments:
                self._must_be_leaves.add(self._arguments[identity])

    def inspect(self, outputs: Sequence[torch.Tensor], around_backward: AroundBackward) -> list[torch.Tensor]:
        """After the call. Sets `retained` if a backward pass is to come, and returns any further outputs for it."""
        hints = self._hints
        if any(each.requires_grad and each.grad_fn is None and not private.is_view(each) for each in outputs):
            _refuse("it returns or stores a new leaf that needs a gradient", "Call requires_grad_() after the call.")
        self._tracked = [position for position, each in enumerate(outputs) if each.grad_fn is not None]
        results = [outputs[position] for position in self._tracked]
        if any(private_autograd.gradient_hooks(self._inputs.arrays[index]) for index in self._arguments.values()):
            _refuse("it registers a gradient hook on an argument", "Register it before the call.")
        if any(each.retains_grad or private_autograd.gradient_hooks(each) for each in results):
            _refuse("it registers a gradient hook, or calls retain_grad(), on a result", "Do that after the call.")
        if hints.accumulates:
            reached = results_reached([edge_of(each) for each in results])
            spent = functools.reduce(operator.or_, (reached.get(node, 0) for node in self._spent_nodes), 0)
            if spent.bit_count() < len(results):
                _refuse(
                    "it runs a backward pass, and also leaves one to its caller", "Detach what it returns or stores."
                )
            return []
        if bool(results) != hints.keeps_history:
            hints.keeps_history = bool(results)
            raise Retry
        if not results:
            return []
        extended = self._with_bases(outputs)
        leaves = [*(self._inputs.arrays[index] for index in self._arguments.values()), *self._leaves.private]
        self.retained = RetainedGraph([extended[position] for position in self._tracked], leaves, around_backward)
        self._check_retained(self.retained)
        return extended[len(outputs) :]

    def _with_bases(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Results that are views of one tensor are made from it on each replay, so that a write to one reaches all."""
        extended, sharers = list(outputs), Counter(map(private.storage_id, outputs))
        results = {edge_of(outputs[position]): outputs[position] for position in self._tracked}
        # Unless something is made from one of those views, whose gradient would then pass it by.
        for edge in {edge for node in history_of(results).nodes for edge in node.next_functions} & results.keys():
            if private.is_view(results[edge]):
                del sharers[private.storage_id(results[edge])]
        positions = {id(each): position for position, each in reversed(list(enumerate(outputs)))}
        slots = Counter(node for node, _ in results)
        for position in list(self._tracked):
            view, storage = outputs[position], private.storage_id(outputs[position])
            base = private.base_of(view)
            if base is None or base.grad_fn is None or base.dtype is not view.dtype or view.is_conj():
                continue
            # Not for the parts of one split. They cannot be written to, and each would get a gradient as large as all.
            if sharers[storage] > slots[view.grad_fn] and storage in self.saving.storages:
                if positions.setdefault(id(base), len(extended)) == len(extended):
                    self._tracked.append(len(extended))
                    extended.append(base)
                self._views[position] = positions[id(base)]
        self._tracked = [position for position in self._tracked if position not in self._views]
        return extended

    def _check_retained(self, retained: RetainedGraph) -> None:
        reached = {id(node.variable) for node in retained.accumulators}
        self._require_private(retained.nodes, reached, self._leaves.real)
        for node in filter(private_autograd.is_python_node, retained.nodes):
            if node.name() == private_autograd.COMPILED_NODE:
                _refuse("a compiled backward pass can run only once for each forward pass", WHOLE_STEP)
            if {"autograd", "backward"} <= private_autograd.backward_names(node):
                _refuse("its backward pass starts another", f"Checkpoint with use_reentrant=False. {WHOLE_STEP}")
            if "grad" in private_autograd.backward_names(node) or self.saving.drops_attributes:
                _refuse(f"{node.name()} may use the attributes of a tensor that it saves", WHOLE_STEP)
        if any(each.version != private.version_of(each.tensor) for each in self.saving.saved):
            _refuse("it overwrites a tensor that its backward pass needs", "Use an op that is not in place.")
        if len(retained.stages) > 1 and (self._has_hooks or (self._has_saving_hooks and self.saving.wrote)):
            _refuse("it has several results, and hooks or checkpoints that could run once for each", WHOLE_STEP)
        if self.saving.outer_hooks and self.saving.wrote_since_saving:
            _refuse("a checkpoint would stop its recomputation before its last write", WHOLE_STEP)

    @property
    def backward_runs_python(self) -> bool:
        if self.retained is None:
            return False
        return (
            self._has_hooks or self._has_saving_hooks or any(map(private_autograd.is_python_node, self.retained.nodes))
        )

    def input_tests(self) -> list[Callable[[Sequence[Any]], bool]]:
        indices = self._must_be_leaves

        def are_leaves(arrays: Sequence[Any]) -> bool:
            return not any(arrays[i].grad_fn is not None or private_autograd.gradient_hooks(arrays[i]) for i in indices)

        return [are_leaves] if indices else []

    def attach(self, executable: Executable, outputs: Sequence[torch.Tensor], state: Container[int]) -> None:
        """Have the executable's results need gradients as the eager call's do. `state` are the outside storages."""
        retained, static_inputs, saved = self.retained, self._inputs.arrays, list(self.saving.saved)
        if retained is None:
            if self._tracked:
                executable.run = with_spent_history(executable.run, self._tracked)
            return
        kept = [*(each.tensor for each in saved), *static_inputs]
        storages = {private.storage_id(each): each.untyped_storage() for each in kept} | dict(self.saving.storages)
        reused = {
            identity: storage
            for identity, storage in storages.items()
            if identity not in state and storage.nbytes() and storage.device == outputs[self._tracked[0]].device
        }
        retained.reused_storages = set(reused)
        sharers = Counter(private.storage_id(outputs[position]) for position in self._tracked)
        alone = {each for each, count in sharers.items() if count == 1 and each in self.saving.storages}
        arguments = list(self._arguments.values())
        differentiable = Differentiable(
            executable.run,
            retained,
            Activations(list(reused.values()), executable),
            self._tracked,
            unshared=[position for position in self._tracked if private.storage_id(outputs[position]) in alone],
            views=self._views,
            arguments=[arguments[index] for index in retained.used_leaves if index < len(arguments)],
            state=[self._leaves.real[i - len(arguments)] for i in retained.used_leaves if i >= len(arguments)],
            weights=[each for each in saved if private.storage_id(each.tensor) in state],
            frees=bool(saved) or self._has_saving_hooks,
            device=outputs[self._tracked[0]].device,
        )
        differentiable.runs_python = self.backward_runs_python
        executable.run, executable.backward = differentiable.run, differentiable
        executable.early = executable.kernel_seconds = None
