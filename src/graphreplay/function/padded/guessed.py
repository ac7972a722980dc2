"""A padded call whose specs are guesses. It is checked more often, and what the checks find is learned."""

import dataclasses
from collections.abc import Callable
from typing import Any

from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.engine import Engine
from graphreplay.function.padded.call import PAD_IT_YOURSELF, PaddedCall
from graphreplay.function.serving.automatic import Form, Guess
from graphreplay.function.serving.dimensions import Path
from graphreplay.function.serving.padding import Padding
from graphreplay.function.values.signature import FlatArgs
from graphreplay.reasons import Reason, reason_here

_MASK = "Mask the padding out inside the function, or pad to a few sizes yourself, as pad_to_multiple_of does."


class GuessedCall(PaddedCall):
    # Nobody has vouched for the padding, and code that reads a size can be wrong for just that one.
    checks_each_size = True
    usual_fix = _MASK

    def __init__(
        self,
        engine: Engine,
        padding: Padding,
        bucket: dict[str, int],
        form: Form,
        guess: Guess,
        arrays: dict[Path, Any],
    ) -> None:
        super().__init__(engine, padding, bucket, guess.specs)
        self._form, self._given = form, arrays
        self._all_axes = list(map(form.axis, bucket))
        self._axes = [form.axis(name) for name, size in padding.sizes.items() if size != bucket[name]]

    def use(self, graph: CacheEntry, flat: FlatArgs, replay: Callable[[], Any]) -> Any:
        if not graph.paddings and self._form.learn_fills(self._fills_in(graph, flat)):
            return self.plainly()  # The next call is padded with them.
        if self._specs not in graph.paddings and self._refuses_blind_spot(graph, flat):
            return self.plainly()
        return super().use(graph, flat, replay)

    def _refuses_blind_spot(self, graph: CacheEntry, flat: FlatArgs) -> bool:
        inputs = {
            number: [(x, *axis) for x in (flat.arrays[i] for i in group) for axis in self._padding.axes.get(id(x), ())]
            for number, group in enumerate(graph.executable.inputs.groups)
        }
        spots = self._arrays.blind_spots(graph.executable.program, self._bucket, inputs)
        for name, problem, source in {each.dimension: each for each in reversed(spots)}.values():
            reason = reason_here("padding", f"padding {name!r} cannot be checked, since {problem}", _MASK)
            if source.file:
                reason = dataclasses.replace(reason, file=source.file, line=source.line)
            self._form.note_refusal([self._form.axis(name)], reason, graph, self._backend.ambient(), is_evident=True)
            self._plain.report(reason)
        return bool(spots)

    def _fills_in(self, graph: CacheEntry, flat: FlatArgs) -> dict[Path, Any]:
        originals, groups = self._padding.unpadded(flat.arrays), graph.executable.inputs.groups
        found = self._arrays.fills_of(graph.executable.program)
        fills = {id(originals[groups[at][0]]): fill for at, fill in found.items() if len(groups[at]) == 1}
        return {path: fills[id(each)] for path, each in self._given.items() if id(each) in fills}

    def _obstacle(self, graph: CacheEntry, flat: FlatArgs) -> Reason | None:
        if graph.executable.draws:
            # Even if the results agree, the generator would end up elsewhere.
            message = "padding cannot be checked, since it draws random numbers, as dropout does"
            return reason_here("padding", message, PAD_IT_YOURSELF)
        return super()._obstacle(graph, flat)

    def _note_pass(self) -> None:
        self._form.note_pass(self._axes)

    def _refuse(self, graph: CacheEntry, reason: Reason) -> None:
        # Then no dimension is worth a capture to try it alone.
        is_general = graph.executable.draws or graph.executable.has_flow
        for axes in [[each] for each in self._all_axes] if is_general else [self._axes]:
            self._form.note_refusal(axes, reason, graph, self._backend.ambient(), is_evident=is_general)
        super()._refuse(graph, reason)
