"""A plain call that takes over from a diverged graph.

Its Python starts from the top. Up to the cut, each op only hands back what the graph has computed.
"""

import contextlib
from typing import Any

import torch

from graphreplay.errors import GraphError
from graphreplay.frameworks.torch import attention, private
from graphreplay.frameworks.torch.ambient import without_cached_casts
from graphreplay.frameworks.torch.arrays import on_storage
from graphreplay.frameworks.torch.capturing import is_recording, this_thread
from graphreplay.frameworks.torch.flow.brancher import Brancher, Node
from graphreplay.frameworks.torch.flow.script import CALL, Given, Line, Made, Progress, is_scripted
from graphreplay.frameworks.torch.tracing import Step, Tracer


class Resumption(Tracer, Brancher):
    def __init__(self, progress: Progress) -> None:
        super().__init__(progress.device.type)
        self.target, self._values = progress.device, progress.values
        self._lines = progress.lines[::-1]
        self._caches_casts = progress.caches_casts
        self.is_behind, self.has_strayed = True, False

    def __enter__(self) -> object:
        # The code must take the same turns as it did in the capture.
        private.report_capturing_when(is_recording)
        torch.clear_autocast_cache()
        super().__enter__()
        self._modes.enter_context(private.visible_literals())
        if not self._caches_casts:
            self._modes.enter_context(without_cached_casts())
        self._modes.callback(self._catch_up)
        this_thread.recording = True
        return self

    def __exit__(self, *error: Any) -> None:
        was_behind = self.is_behind
        super().__exit__(*error)
        if was_behind and error[0] is None:
            raise self._strayed("the end of the call")

    def _catch_up(self) -> None:
        self.is_behind = this_thread.recording = False
        self._values.clear()

    def _next(self, op: Any) -> Line:
        if self._lines[-1].op != op:
            raise self._strayed(op)
        line = self._lines.pop()
        if not self._lines:
            self._catch_up()
        return line

    def _strayed(self, found: object) -> GraphError:
        self.has_strayed = True
        return GraphError(
            f"A graphed call took a new branch, but its Python then came to {found} where its capture had "
            f"{self._lines[-1].op}. Only its work before the branch has taken effect, and later calls run plainly. "
            "Give key= the state that no guard sees."
        )

    def execute(self, step: Step) -> Any:
        if not (self.is_behind and is_scripted(step)):
            return step.run()
        line = self._next(step.overload)
        if not line.is_skipped:
            return step.run()
        result = self._result(line.result, step.tensors)
        has_seeds = step.op.name in attention.FORWARD and step.op.draws(step.args, step.kwargs)
        return attention.as_plain(result) if has_seeds else result

    def pass_call(self) -> list[Any] | None:
        line = self._next(CALL)
        with self.suspended():
            return self._result(line.result, []) if self.is_behind else None

    def _result(self, template: Any, given: list[torch.Tensor]) -> Any:
        if type(template) is Given:
            tensor = given[template.position]
            if tensor.shape != template.shape:
                tensor.resize_(template.shape).as_strided_(template.shape, template.strides)
            return tensor
        if type(template) is Made:
            # What was dead at the cut is never read.
            memory = self._values.get(template.number)
            if memory is None:
                memory = torch.empty(template.size, dtype=torch.uint8, device=self.target)
            return on_storage(memory.untyped_storage(), *template.layout)
        if type(template) in (list, tuple):
            return type(template)(self._result(each, given) for each in template)
        return template.clone() if isinstance(template, torch.Tensor) else template

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        return _PassedNode()


class _PassedNode:
    def body(self, index: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def again(self, flag: torch.Tensor) -> None:
        pass
