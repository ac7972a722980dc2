"""Turns a decoding step, whose cache and mask grow, into a call whose shapes stay the same."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, EncoderDecoderCache

from graphreplay.frameworks.transformers import caches
from graphreplay.reasons import Reason, reason_at_caller

_CONSTANTS = (type(None), bool, int, float, str)
_ENCODED = "last_hidden_state"
# A new length costs a capture, so a cache starts as long as this many bytes allow, within these lengths.
_CHEAP_BYTES, _SHORTEST, _LONGEST_AT_FIRST = 32 << 20, 128, 1024
_HEADROOM = 64  # tokens, so that a new cache is not outgrown at once
_MOST_WASTE = 4
_NO_FIX = "Nothing needs fixing in your code: such models are not served."


def _reason(message: str, fix: str = _NO_FIX) -> Reason:
    return reason_at_caller("generation", message, fix)


def cache_among(kwargs: dict[str, Any]) -> str | None:
    return next((name for name, value in kwargs.items() if Cache in type(value).__mro__), None)


class Step:
    """A call of a model on one new token for each sequence."""

    def __init__(self, model: Any, kwargs: dict[str, Any], cache_name: str) -> None:
        self.model, self.cache_name, self.inputs = model, cache_name, dict(kwargs)
        self.cache = self.inputs.pop(cache_name)
        has_encoder = type(self.cache) is EncoderDecoderCache
        self.mask_name = "decoder_attention_mask" if has_encoder else "attention_mask"
        self.mask = self.inputs.pop(self.mask_name, None)
        self.encoded: Any = self.inputs.pop("encoder_outputs", None) if has_encoder else None
        # Only a model of text is sure to apply this mask to the encoder's results. Others get no padding there.
        self.pads_source = has_encoder and model.main_input_name == "input_ids"
        self.source_mask = self.inputs.pop("attention_mask", None) if self.pads_source else None
        if has_encoder and model.config.model_type == "whisper":
            self.inputs.pop("attention_mask", None)  # It is as long as the recording, and the decoder never sees it.

    def obstacle(self) -> Reason | None:
        if self.inputs.get("output_attentions") or self.model.config.output_attentions:
            return _reason("attention weights have a new shape on each step", "Leave output_attentions off.")
        if torch.is_grad_enabled():
            return _reason("gradients cannot flow through a static cache", "Take the steps under torch.no_grad().")
        for name in ("return_dict", "use_cache"):
            if self.inputs.get(name) is False:
                return _reason(f"a step is passed {name}=False", "Leave that argument out.")
        if self.encoded is not None and not {_ENCODED, "hidden_states", "attentions"}.issuperset(self.encoded):
            return _reason("its encoder returns more than hidden states")
        for name, value in self.inputs.items():
            if isinstance(value, torch.Tensor):
                is_fixed = value.shape[-1:] == (1,) or name == "attention_mask"
            else:
                is_fixed = type(value) in _CONSTANTS or (type(value) is dict and not value)
            if not is_fixed:
                return _reason(f"each step is passed {name}, which may grow", "Leave that argument out.")
        return None

    def layout(self) -> "Layout | Reason | None":
        """None while the cache is empty or full."""
        if (part := caches.unsupported_part(self.cache)) is not None:
            return _reason(f"its cache {part}", "Use the default cache, unless the model needs this one.")
        own, cross = caches.layers_of(self.cache)
        if not own or not own[0].is_initialized:
            return None
        length, source = caches.filled_length(own), caches.filled_length(cross) if cross else 0
        if length is None or source is None or any(each.ndim != 4 for each in caches.tensors_of(own)):
            return _reason("the layers of its cache are not alike")
        batch, room = own[0].keys.shape[0], caches.room_in(own)
        if not length or length == room:
            return None
        if not _fits(self.mask, batch, length + 1) or not _fits(self.source_mask, batch, source):
            return _reason("its attention mask is built outside the model", "Leave the choice of cache to generate().")
        if self.source_mask is not None and not self.source_mask.any(1).all():
            return _reason("one of its rows has no token, and would attend to the padding", "Leave that row out.")
        if self.inputs.get("position_ids") is None and _counts_positions_in_mask(self.model):
            return _reason("it is passed no position_ids, and would take them from the mask's length")
        if cross and (self.encoded is None or self.encoded[_ENCODED].shape[:2] != (batch, source)):
            return _reason("its encoder's results do not match its cache")
        shapes = tuple(
            (*each.shape[:2], each.shape[3], each.dtype, each.device) for each in caches.tensors_of(own + cross)
        )
        shapes += tuple(
            (*each.shape, each.dtype) for each in caches.recurrent_states(caches.recurrent_layers(self.cache))
        )
        stream = torch.cuda.current_stream(own[0].keys.device) if own[0].keys.is_cuda else None
        sliding, exact_source = tuple(layer.is_sliding for layer in own), None if self.pads_source else source
        return Layout((id(self.model), self.cache_name, shapes, sliding, stream, exact_source), length, source, room)

    def static_inputs(self, layout: "Layout", call: Callable[..., Any]) -> "StaticInputs | None":
        """None if there is no memory for them."""
        try:
            return StaticInputs(self, layout, call)
        except torch.OutOfMemoryError:
            return None


def step_of(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | Reason | None:
    """None for a prompt."""
    if (name := cache_among(kwargs)) is None:
        return None
    ids = kwargs.get("decoder_input_ids", args[0] if len(args) == 1 else kwargs.get("input_ids"))
    if not isinstance(ids, torch.Tensor) or ids.shape[1:] != (1,) or len(args) > 1:
        return None
    step = Step(model, {"input_ids": args[0], **kwargs} if args else kwargs, name)
    return step.obstacle() or step


def expect_steps(kwargs: dict[str, Any]) -> Callable[[], None] | None:
    """After a prompt, keeps the library from building a mask for its own static cache. Returns what ends that."""
    cache = kwargs.get(cache_among(kwargs) or "")
    if cache is None or caches.unsupported_part(cache) or not cache.is_compileable:
        return None
    length = caches.filled_length(caches.layers_of(cache)[0])
    return caches.Watch(cache, length, lambda: None).end if length else None


def _counts_positions_in_mask(model: Any) -> bool:
    """Others ask the cache. Guidance and PEFT's prompt tuning pass no positions."""
    return hasattr(model.base_model, "rope_deltas") or model.config.model_type == "opt"


def _fits(mask: Any, *shape: int) -> bool:
    return mask is None or (isinstance(mask, torch.Tensor) and mask.shape == shape)


class Layout(NamedTuple):
    kind: Hashable  # all that a static cache must match exactly
    length: int  # the tokens so far
    source_length: int  # those of the encoder
    room: int | None


def _length_for(needed: int, layers: list[Any], limit: int | None) -> int:
    token_bytes = sum(each.nbytes // each.shape[2] for each in caches.tensors_of(layers))
    cheap = min(max(_CHEAP_BYTES // max(token_bytes, 1), _SHORTEST), _LONGEST_AT_FIRST)
    length = 1 << max((needed + _HEADROOM - 1).bit_length(), cheap.bit_length() - 1)
    # Some models cut their masks from a table of that size.
    return limit if limit is not None and needed <= limit < length else length


def _lengths_for(step: Step, layout: Layout) -> tuple[int, int]:
    own, cross = caches.layers_of(step.cache)
    config = step.model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    source = _length_for(layout.source_length, cross, limit) if step.pads_source else layout.source_length
    return _length_for(layout.length + 1, own, limit), source


class StaticInputs:
    """A static cache and the masks that go with it. They stand for one of the library's caches at a time."""

    def __init__(self, step: Step, layout: Layout, call: Callable[..., Any]) -> None:
        (own, cross), (self.length, self.source_length) = caches.layers_of(step.cache), _lengths_for(step, layout)
        self.kind, batch, device = layout.kind, own[0].keys.shape[0], own[0].keys.device
        self._encoded = self._source_mask = None
        with torch.inference_mode(False):  # Later requests may be outside that mode.
            self._cache = caches.static_like(step.cache, self.length, self.source_length)
            self._mask = torch.zeros(batch, self.length, dtype=torch.long, device=device)
            fixed: dict[str, Any] = {step.mask_name: self._mask}
            if cross:
                states = step.encoded[_ENCODED]
                self._encoded = states.new_zeros(batch, self.source_length, *states.shape[2:])
                fixed["encoder_outputs"] = type(step.encoded)(**{_ENCODED: self._encoded})
            if step.pads_source:
                self._source_mask = fixed["attention_mask"] = self._mask.new_zeros(batch, self.source_length)
        self.function = functools.partial(call, **fixed, **{step.cache_name: self._cache})
        self._own, self._cross = caches.layers_of(self._cache)
        self._recurrent = caches.recurrent_layers(self._cache)
        tensors = caches.tensors_of(self._own + self._cross) + caches.recurrent_states(self._recurrent)
        self.nbytes = sum(each.nbytes for each in tensors)
        self._first: Step | None = None
        self._watch: caches.Watch | None = None

    def suits(self, step: Step, layout: Layout) -> bool:
        if layout.kind != self.kind or layout.length >= self.length or layout.source_length > self.source_length:
            return False
        return self.length <= _MOST_WASTE * _lengths_for(step, layout)[0]

    def load(self, step: Step, layout: Layout) -> None:
        """From now on the new tokens are kept here, until something uses the library's cache."""
        own, cross = caches.layers_of(step.cache)
        caches.copy_into(self._own, own, layout.length)
        caches.copy_states(self._recurrent, caches.recurrent_layers(step.cache))
        self._mask.zero_()
        if self._encoded is not None:
            caches.copy_into(self._cross, cross, layout.source_length)
            self._encoded.zero_()[:, : layout.source_length] = step.encoded[_ENCODED]
        if self._source_mask is not None:
            self._source_mask.zero_()[:, : layout.source_length] = 1 if step.source_mask is None else step.source_mask
        self._first, self._start, self._stop = step, layout.length, min(self.length, layout.room or self.length)
        self._watch = caches.Watch(step.cache, layout.length, self._write_back)

    def continues(self, step: Step) -> bool:
        first, watch = self._first, self._watch
        if first is None or watch is None or watch.length >= self._stop:
            return False
        is_same = step.cache is first.cache and step.model is first.model and step.encoded is first.encoded
        return is_same and step.source_mask is first.source_mask and _fits(step.mask, len(self._mask), watch.length + 1)

    def run(self, step: Step, graphed: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> Any:
        watch = self._watch
        assert watch is not None
        columns = self._mask.narrow(1, 0, watch.length + 1)
        if step.mask is None:
            columns.fill_(1)
        else:
            columns.copy_(step.mask)
        output = graphed((), step.inputs)
        watch.length += 1
        if self._watch is None:  # A hook used the library's cache during the step, so it lacks this token.
            self._append(step.cache, watch.length - 1, watch.length)
        for name, value in list(output.items()):
            if value is self._cache:
                output[name] = step.cache
            elif value is self._encoded:
                output[name] = step.encoded[_ENCODED]
        return output

    @property
    def is_loaded(self) -> bool:
        return self._watch is not None

    def unload(self) -> None:
        if self._watch is not None:
            self._watch.end()

    def _write_back(self) -> None:
        assert self._first is not None and self._watch is not None
        cache, length, self._first, self._watch = self._first.cache, self._watch.length, None, None
        self._append(cache, self._start, length)

    def _append(self, cache: Any, start: int, stop: int) -> None:
        if stop > start:
            caches.append_to(caches.layers_of(cache)[0], self._own, start, stop)
            caches.copy_states(caches.recurrent_layers(cache), self._recurrent)
