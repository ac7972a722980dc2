"""Moves keys and values between the cache that `generate` holds and a static one that a graph can use."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, StaticCache, StaticLayer

from graphreplay.frameworks.torch import private
from graphreplay.reasons import LibraryState

_LAYERS: tuple[type, ...] = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_LAYERS += (StaticLayer, cache_utils.StaticSlidingWindowLayer)
# Its state has a fixed size. Models such as Qwen3.5 mix it with attention.
_RECURRENT = cache_utils.LinearAttentionLayer
_WATCH = "_graphreplay_watch"


def layers_of(cache: Any) -> tuple[list[Any], list[Any]]:
    """Those of self-attention, and those of cross-attention."""
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache.layers, cache.cross_attention_cache.layers
    return [layer for layer in cache.layers if type(layer) is not _RECURRENT], []


def recurrent_layers(cache: Any) -> list[Any]:
    return [] if type(cache) is EncoderDecoderCache else [each for each in cache.layers if type(each) is _RECURRENT]


def recurrent_states(layers: Sequence[Any]) -> list[torch.Tensor]:
    states = (each for layer in layers for each in (*layer.conv_states.values(), *layer.recurrent_states.values()))
    return [each for each in states if each is not None]


def copy_states(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    if states := recurrent_states(targets):
        private.copy_all(states, recurrent_states(sources))


def unsupported_part(cache: Any) -> str | None:
    """What keeps a static copy from standing for this cache, if anything."""
    halves = (
        (cache.self_attention_cache, cache.cross_attention_cache) if type(cache) is EncoderDecoderCache else [cache]
    )
    for half in halves:
        if type(half) not in (DynamicCache, StaticCache):
            return f"is a {type(half).__name__}"
        if half.offloading:
            return "is offloaded"
        mixes = half is cache and any(type(layer) in _LAYERS for layer in half.layers)
        for layer in half.layers:
            if type(layer) not in _LAYERS and not (mixes and type(layer) is _RECURRENT and not layer.record_past):
                return f"has a {type(layer).__name__}"
    return None


def filled_length(layers: Sequence[Any]) -> int | None:
    """None unless all hold the same number of tokens."""
    if not all(layer.is_initialized for layer in layers):
        return None
    lengths = [layer.get_seq_length() for layer in layers]
    on_device = [each for each in lengths if isinstance(each, torch.Tensor)]
    found = {each for each in lengths if isinstance(each, int)}
    found.update(torch.stack(on_device).flatten().tolist() if on_device else ())
    return found.pop() if len(found) == 1 else None


def room_in(layers: Sequence[Any]) -> int | None:
    return min((layer.max_cache_len for layer in layers if type(layer) is StaticLayer), default=None)


def tensors_of(layers: Sequence[Any]) -> list[torch.Tensor]:
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


class _Layer(StaticLayer, LibraryState):  # type: ignore[misc]
    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Under autocast a dynamic layer may be wider than what it is given, which its `cat` then promotes.
        if keys.dtype != self.keys.dtype or values.dtype != self.values.dtype:
            keys, values = keys.to(self.keys.dtype), values.to(self.values.dtype)
        return super().update(keys, values, *args, **kwargs)


def _static_layer(layer: Any, length: int) -> Any:
    """A sliding layer gets the full length too, and its mask hides the rest. So no step has to shift its contents."""
    if type(layer) is _RECURRENT:
        return copy.deepcopy(layer)
    static = _Layer(max_cache_len=length)
    static.lazy_initialization(layer.keys, layer.values)
    static.is_sliding = layer.is_sliding
    return static


def _static_half(half: Any, length: int) -> Any:
    cache = StaticCache.__new__(StaticCache)  # Its constructor would take the layers from a config.
    Cache.__init__(cache, layers=[_static_layer(layer, length) for layer in half.layers])
    return cache


def static_like(cache: Any, length: int, source_length: int) -> Any:
    if type(cache) is not EncoderDecoderCache:
        return _static_half(cache, length)
    halves = _static_half(cache.self_attention_cache, length), _static_half(cache.cross_attention_cache, source_length)
    static = EncoderDecoderCache(*halves)
    static.is_updated = dict(cache.is_updated)
    return static


def copy_into(static: Sequence[Any], layers: Sequence[Any], length: int) -> None:
    """`layers` have seen `length` tokens, of which a sliding one keeps the last."""
    targets, sources, counters = tensors_of(static), tensors_of(layers), [each.cumulative_length for each in static]
    # A mask hides an earlier request's numbers, but not its NaNs.
    private.op_for_lists("zero_")(targets)
    private.op_for_lists("zero_")(counters)
    private.op_for_lists("add_")(counters, length)
    for target, source in zip(targets, sources, strict=True):
        kept = min(length, source.shape[2])
        target.narrow(2, length - kept, kept).copy_(source if kept == source.shape[2] else source[:, :, :kept])


def append_to(layers: Sequence[Any], static: Sequence[Any], start: int, stop: int) -> None:
    for layer, source in zip(layers, static, strict=True):
        # A sliding layer keeps a view of its last update, whose strides depend on how many tokens that added.
        for first, last in itertools.pairwise(sorted({start, stop - layer.is_sliding, stop})):
            layer.update(source.keys.narrow(2, first, last - first), source.values.narrow(2, first, last - first))


class Watch:
    """Calls `before_use` once, when anything is about to use these layers, such as beam search or the user's code.

    Until then each has a subclass of its class. That answers what the library asks on every step, as a dynamic layer
    would, so that no mask is built outside the graph.
    """

    def __init__(self, cache: Any, length: int, before_use: Callable[[], None]) -> None:
        own, cross = layers_of(cache)
        self.length, self._layers, self._before_use = length, [*own, *cross, *recurrent_layers(cache)], before_use
        self._lengths = {id(layer): layer.get_seq_length() for layer in cross}
        for layer in self._layers:
            vars(layer)[_WATCH] = self
            layer.__class__ = _WATCHED[type(layer)]

    def length_of(self, layer: Any) -> Any:
        return self._lengths.get(id(layer), self.length)

    def end(self) -> None:
        layers, self._layers = self._layers, []
        for layer in layers:
            object.__setattr__(layer, "__class__", type(layer).__base__)
            del vars(layer)[_WATCH]
        if layers:
            self._before_use()


def _watched(base: type) -> type:
    def get(layer: Any, name: str) -> Any:
        watch = object.__getattribute__(layer, _WATCH)
        if name == "is_compileable":
            return False
        if name == "__class__":
            return base
        if name == "get_seq_length" and base is not _RECURRENT:
            return lambda: watch.length_of(layer)
        if name != "is_sliding":
            watch.end()
        return object.__getattribute__(layer, name)

    def put(layer: Any, name: str, value: Any) -> None:
        object.__getattribute__(layer, _WATCH).end()
        setattr(layer, name, value)

    return type(base)(base.__name__, (base,), {"__getattribute__": get, "__setattr__": put})


_WATCHED = {base: _watched(base) for base in (*_LAYERS, _RECURRENT)}
