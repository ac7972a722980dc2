"""What `dynamic=` and `buckets=` do to a call before it is dispatched."""

import numbers
from typing import Any

import numpy as np

from graphreplay import frameworks
from graphreplay.errors import InputError
from graphreplay.frameworks.adapted.numbers import NumberPlacer
from graphreplay.function import phases
from graphreplay.function.dispatch import connect, dispatch, look_up
from graphreplay.function.engine import Engine
from graphreplay.function.padded.call import PaddedCall
from graphreplay.function.padded.learning import call_and_learn
from graphreplay.function.serving.buckets import Buckets, bucket_for
from graphreplay.function.serving.padding import NamedArguments, Padding
from graphreplay.function.state.observer import this_thread
from graphreplay.function.values.signature import Arguments
from graphreplay.reasons import reason_here

_NUMBERS = (numbers.Number, np.bool_)


class Frontend:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._buckets = engine.options.buckets if isinstance(engine.options.buckets, Buckets) else None
        self._numbers = NamedArguments(engine.function, engine.options.dynamic, "dynamic")
        self._written: set[str] = set()
        self._placer = NumberPlacer(engine.function)
        self._padded = NamedArguments(engine.function, self._buckets._inputs if self._buckets else (), "buckets")

    def with_numbers_on_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """On plain calls too, so that the function always gets the same."""
        engine = self.engine
        if not engine.options.dynamic:
            return args, kwargs
        given = self._numbers.given(args, kwargs)
        values = {name: each for name, each in (self._numbers.defaults | given).items() if isinstance(each, _NUMBERS)}
        for name, value in given.items():
            if not (name in values or value is None or frameworks.is_array(value) or frameworks.is_adapted(value)):
                raise InputError(f"dynamic names {name}, which must be a number, not a {type(value).__name__}.")
        arrays = frameworks.as_arrays(values, (*args, *kwargs.values()), self._placer, engine.backend_name)
        return self._numbers.replaced(args, kwargs, arrays)

    def padding_for(self, arguments: Arguments) -> Padding:
        assert self._buckets is not None
        return Padding(self._buckets, self._padded, self.engine.roles, self._written, arguments)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.engine.needs_label():
            return self.engine.labelled(self.call, args, kwargs)
        engine, arguments = self.engine, self.with_numbers_on_device(args, kwargs)
        if engine.options.buckets is None or not self.can_substitute():
            return dispatch(engine, *arguments)
        if self._buckets is None:
            return call_and_learn(engine, arguments, self._written)
        padding, bucket = self.padding_for(arguments), {}
        for name, size in padding.sizes.items():
            if (fitting := bucket_for(self._buckets, name, size)) is None:
                message = f"'{name}' is {size} in {padding.paths[name]}, which is above its largest bucket"
                reason = engine.policy.without_signature(reason_here("beyond_buckets", message), phases.current().name)
                engine.plain.report(reason)
                return self._call_plainly(arguments)
            bucket[name] = fitting
        if bucket == padding.sizes:
            return dispatch(engine, *arguments)
        if 0 in padding.sizes.values():
            return self._call_plainly(arguments)
        return look_up(engine, padding.resized(bucket), PaddedCall(engine, padding, bucket))

    def can_substitute(self) -> bool:
        """False if calls must now go as they are: with no backend, off, or inside a capture or a checkpoint."""
        engine = self.engine
        if not connect(engine) or phases.current().name == "off" or this_thread.observer:
            return False
        return not (engine.backend.is_capturing() or engine.may_be_in_checkpoint())

    def _call_plainly(self, arguments: Arguments) -> Any:
        with self.engine.mutex:
            self.engine.capture_lock.wait()
        return self.engine.plain.run(*arguments)
