"""One call under `buckets="auto"`: padded as far as is known to be right, or else unpadded and learned from."""

import dataclasses
from collections.abc import Callable
from typing import Any

from graphreplay.function import phases
from graphreplay.function.cache.entries import WarmupRecord
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.dispatch import dispatch, look_up
from graphreplay.function.engine import Engine
from graphreplay.function.padded.call import PAD_IT_YOURSELF
from graphreplay.function.padded.guessed import GuessedCall
from graphreplay.function.serving.automatic import Form, sample_of
from graphreplay.function.serving.dimensions import Axis, Shapes, shapes_of
from graphreplay.function.serving.example import Example
from graphreplay.function.serving.ladder import Ladder
from graphreplay.function.serving.padding import Padding
from graphreplay.function.values.signature import Arguments
from graphreplay.function.warmup import reason_for_error
from graphreplay.reasons import REAL_CALLS, Reason, reason_here

_MOST_FAILED_TRIES = 8


def call_and_learn(engine: Engine, arguments: Arguments, written: set[str]) -> Any:
    undo: list[Callable[[], None]] = []
    try:
        return _call(engine, arguments, written, undo)
    except Exception:
        # The call may have been too large for the function, so that no other can be padded to its size.
        with engine.mutex:
            for each in undo:
                each()
        raise


def _call(engine: Engine, arguments: Arguments, written: set[str], undo: list[Callable[[], None]]) -> Any:
    with engine.mutex:
        assert engine.automatic is not None
        form, arrays = engine.automatic.form_of(arguments, engine.roles)
        shapes = shapes_of(arrays)
        is_empty = any(0 in each for each in shapes.values())
        sizes = {} if is_empty else form.sizes_in(shapes)
        unpadded = form.unpadded(engine.backend) if sizes else {}
        padded = {name: size for name, size in (sizes or {}).items() if name not in unpadded}
        undo += (ladder.saved() for name, size in padded.items() if size > (ladder := form.ladder(name)).largest_seen)
        # Under "replay" a better size could get no graph.
        most_graphs = 0 if phases.current().name == "replay" else engine.options.max_graphs
        bucket = form.bucket_for(padded, most_graphs) if sizes else {}
        if bucket != padded:
            guess = form.guess(tuple(padded))
            padding = Padding(guess.buckets, form.parameters, engine.roles, written, arguments, guessed_sizes=padded)
            call = GuessedCall(engine, padding, bucket, form, guess, arrays)
            trials = [
                _Trial(engine, form, name, size)
                for name, size in bucket.items()
                if size != padded[name] and form.trial_key(name, size) not in form.tried
            ]
    if sizes is None:
        return _call_as_sample(engine, form, shapes, arguments)
    for reason in unpadded.values():
        engine.plain.report(reason)
    if bucket == padded:
        return dispatch(engine, *arguments)
    for trial in trials:
        if not trial.passes(padding):
            # Only a true call that returns shows that the padding was to blame.
            result = dispatch(engine, *arguments)
            trial.learn()
            return result
    return look_up(engine, padding.resized(bucket), call)


def _call_as_sample(engine: Engine, form: Form, shapes: Shapes, arguments: Arguments) -> Any:
    result = dispatch(engine, *arguments)
    with engine.mutex:
        form.learn(*sample_of(form, shapes, arguments, result, engine.roles))
    return result


class _Trial:
    """A dry run with one dimension padded, before any graph runs so. It tests indices, which a graph cannot."""

    def __init__(self, engine: Engine, form: Form, name: str, size: int) -> None:
        self._engine, self._form, self._name, self._size = engine, form, name, size
        self._axis: Axis = form.axis(name)
        self._ladder: Ladder = form.ladder(name)
        self._is_beyond = size > self._ladder.largest_seen
        self._key = form.trial_key(name, size)
        self._refusal: Reason | None = None
        self._raised = False

    def passes(self, padding: Padding) -> bool:
        engine, key = self._engine, object()
        try:
            # With a key of its own, it has no graph yet, and leaves nothing that a real call would find.
            with phases.phase("warmup", key):
                look_up(engine, padding.resized(padding.sizes | {self._name: self._size}), Example())
        except Exception as error:
            message = f"with '{self._name}' padded to {self._size} it raises {{}}"
            reason = reason_for_error(error, "padding", message)
            self._refusal, self._raised = dataclasses.replace(reason, fix=PAD_IT_YOURSELF), True
        with engine.mutex:
            caches: dict[Any, SignatureCache] = dict(engine.table.caches)
            caches = {each: cache for each, cache in caches.items() if each[-1] is key}
            for each in caches:
                engine.table.forget(each)
            record = next((cache.latest for cache in caches.values()), None)
            if self._raised or not isinstance(record, WarmupRecord):
                return False
            self._refusal = record.refusal
            if record.refusal is None:
                self._form.tried |= {self._key, (self._axis, None)}
        return record.refusal is None

    def learn(self) -> None:
        """After it has not passed."""
        form, reason = self._form, self._refusal
        with self._engine.mutex:
            if self._raised and self._is_beyond:
                self._ladder.stay_below(self._size)
                return
            if reason is None:
                # Other threads kept it from running, or its state had not settled.
                form.failed_tries += 1
                if form.failed_tries < _MOST_FAILED_TRIES:
                    return
                reason = self._engine.plain.last_reported or reason_here(
                    "padding", "padding cannot be checked, since no dry run of it succeeds", PAD_IT_YOURSELF
                )
            elif reason.fix == REAL_CALLS:
                reason = dataclasses.replace(reason, fix=PAD_IT_YOURSELF)
            form.note_refusal([self._axis], reason, None, None)
        self._engine.plain.report(reason)
