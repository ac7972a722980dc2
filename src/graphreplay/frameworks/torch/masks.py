"""Dropping the constant attention masks that libraries build only under capture, which select slower kernels.

The kernel is chosen before any op is dispatched, so this pass works during the capture and not on its program.
"""

import math
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.attention_calls import AttentionCall, Operand
from graphreplay.frameworks.torch.constants import constant_slice, evaluate
from graphreplay.frameworks.torch.interception import proceed
from graphreplay.frameworks.torch.interpreter import tensor_on
from graphreplay.frameworks.torch.recorder import Recorder
from graphreplay.frameworks.torch.tensors import collapsed, is_dense
from graphreplay.ir.program import Block, Buffer, Op, View
from graphreplay.passes.fusion.views import is_row_major
from graphreplay.runtime.hints import CaptureRequest, Retry
from graphreplay.tuning import TUNING


class ConstantMasks:
    """Calls attention as the last warm-up call did, in every place or in none.

    With only some masks dropped, the result would have the bits of neither the plain call nor an unoptimized graph.
    """

    def __init__(self, request: CaptureRequest, recorder: Recorder) -> None:
        hints = self._hints = request.hints
        self._recorder, self._plain = recorder, iter(hints.attention_calls)
        self._dropped = 0
        self._verdicts: dict[object, bool] = {}  # layers share a mask
        has_mask = {each.attn_mask is not None for each in hints.attention_calls}
        # A plain call that reads values may pass a mask for these inputs and none for others.
        may_vary = True in has_mask and bool(hints.reads)
        is_wanted = request.optimize and "masks" in TUNING.passes and False in has_mask
        has_obstacle = hints.has_flow or hints.uses_foreign_code or hints.runs_compiled_code or hints.keeps_masks
        self.is_on = is_wanted and not (may_vary or has_obstacle)

    def attend(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, plain = AttentionCall(*args, **kwargs), next(self._plain, None)
        if call.described() != plain:
            with private.unobserved(), private.untraced():
                restored = None if plain is None else self._restored(call, plain)
            if restored is not None:
                self._dropped += 1
                return proceed(function, **restored._asdict())
            self._give_up()
        return proceed(function, *args, **kwargs)

    def finish(self, has_unseen_code: bool) -> list[str]:
        """Returns notes for the report. Such code may write a mask, or use it again as a checkpoint does."""
        if has_unseen_code or next(self._plain, None) is not None:
            self._give_up()
        calls = "call" if self._dropped == 1 else "calls"
        return [f"unmasked: {self._dropped} attention {calls} had a constant mask"] if self._dropped else []

    def _give_up(self) -> None:
        self.is_on = False
        if self._dropped:
            self._hints.keeps_masks = True
            raise Retry

    def _restored(self, call: AttentionCall, plain: AttentionCall) -> AttentionCall | None:
        """The plain call, if it means the same."""
        if plain.attn_mask is not None or call.is_causal or private.in_function_transform():
            return None
        if not all(map(_is_ordinary, call[:4])) or call.attn_mask.requires_grad:
            return None
        restored = call._replace(attn_mask=None, is_causal=plain.is_causal)
        # The tensors that stand for the original heads have no history, and count no writes.
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in call[:3])
        if plain.enable_gqa and not call.enable_gqa and not needs_gradient:
            key, value = self._unrepeated(call.key, plain.key), self._unrepeated(call.value, plain.value)
            restored = restored._replace(key=key, value=value, enable_gqa=True)
        return restored if restored.described() == plain and self._is_implied(call, plain.is_causal) else None

    def _is_implied(self, call: AttentionCall, is_causal: bool) -> bool:
        """Whether the mask says just what `is_causal` does."""
        view = self._recorder.view_of(call.attn_mask)
        if (ops := constant_slice(self._recorder.program.body, view.buffer)) is None:
            return False
        lengths = call.query.shape[-2], call.key.shape[-2]
        if (key := (ops, view, lengths, is_causal)) not in self._verdicts:
            mask = evaluate(ops, view)
            self._verdicts[key] = mask is not None and _has_pattern(mask, lengths, is_causal)
        return self._verdicts[key]

    def _unrepeated(self, tensor: torch.Tensor, plain: Any) -> torch.Tensor | None:
        """The heads that this key or value repeats, if they are still there and laid out as in the plain call."""
        if not isinstance(plain, Operand) or tensor.dim() != 4:
            return None
        if tensor.shape == plain.shape:
            return tensor
        heads = _heads_of(self._recorder.program.body, self._recorder.view_of(tensor))
        if heads is None or heads.shape != plain.shape or _steps(heads) != _steps(plain):
            return None
        storage = self._recorder.storages().get(heads.buffer)
        return None if storage is None else tensor_on(storage, heads._replace(strides=plain.strides))


def _is_ordinary(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and is_dense(value)


def _has_pattern(mask: torch.Tensor, lengths: tuple[int, int], is_causal: bool) -> bool:
    if is_causal and mask.shape[-2:] != lengths:
        return False
    wanted = torch.ones(lengths if is_causal else (), dtype=torch.bool, device=mask.device)
    wanted, mask = wanted.tril_() if is_causal else wanted, collapsed(mask)
    if mask.dtype is not torch.bool:
        wanted = torch.where(wanted, 0.0, -math.inf).to(mask.dtype)
    return torch.equal(*torch.broadcast_tensors(mask, wanted))


def _heads_of(block: Block, repeated: View) -> View | None:
    """Undoes `x[:, :, None].expand(...).reshape(...)`, which copies unless there is one head."""
    batch, _, *rest = repeated.shape
    if repeated.strides[1] == 0:
        return repeated._replace(shape=(batch, 1, *rest))
    written: set[Buffer] = set()
    for op in reversed(block):
        if repeated.buffer in op.makes:
            break
        written.update(each.buffer for each in op.writes)
    else:
        return None
    if not (isinstance(op, Op) and op.target is torch.ops.aten.clone.default and op.reads):
        return None
    source, copy = op.reads[0], op.results
    if len(source.shape) != 5 or source.strides[2] or not written.isdisjoint((source.buffer, repeated.buffer)):
        return None
    is_whole = repeated.shape == (source.shape[0], source.shape[1] * source.shape[2], *source.shape[3:])
    is_alike = (repeated.dtype, repeated.offset, repeated.is_negated) == (copy.dtype, copy.offset, False)
    if not (is_whole and is_alike and is_row_major(copy) and is_row_major(repeated)):
        return None
    return source._replace(shape=(*source.shape[:2], *rest), strides=source.strides[:2] + source.strides[3:])


def _steps(array: View | Operand) -> list[int]:
    """The strides that matter."""
    return [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
