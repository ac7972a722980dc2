"""Reading from a program which value marks padding in each of its inputs."""

from collections import defaultdict
from typing import Any

from graphreplay.ir.program import Buffer, Kind, Op, Program, View, ops_of

_COPIES = ("clone", "_to_copy", "constant_pad_nd")
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")


def fills_of(program: Program) -> dict[int, Any]:
    """By the input's number, for those inputs whose use shows it."""
    inputs: dict[Buffer, int] = {}  # with their copies
    uses: defaultdict[int, list[tuple[Op, int]]] = defaultdict(list)
    for op in ops_of(program.body):
        for position, view in enumerate(op.args):
            if not isinstance(view, View):
                continue
            number = view.buffer.number if view.buffer.kind is Kind.INPUT else inputs.get(view.buffer)
            if number is not None and op.name in _COPIES:
                inputs.update(dict.fromkeys(op.makes, number))
            elif number is not None:
                uses[number].append((op, position))
    return {number: fill for number, each in uses.items() if (fill := _fill_for(each)) is not None}


def _fill_for(uses: list[tuple[Op, int]]) -> Any:
    def given_to(names: tuple[str, ...], position: int) -> list[Op]:
        return [op for op, at in uses if at == position and op.name in names]

    lookups = [op for op, _ in uses if op.can_trap and not op.name.startswith("nll_loss")]
    if losses := given_to(_LOSSES, 1):
        # Labels. The index that the loss ignores would be out of range for any other op.
        return None if lookups else losses[0].args[4]
    if tables := given_to(("embedding",), 1):
        # Token ids, in which the model looks for its padding token.
        sought = {op.args[1] for op in given_to(("eq", "ne"), 0) if type(op.args[1]) is int}
        rows = min(op.args[0].shape[0] for op in tables)
        return min(sought) if len(sought) == 1 and 0 <= min(sought) < rows else None
    # A mask that is true for what is left out, as `key_padding_mask` is.
    return True if given_to(("masked_fill", "masked_fill_"), 1) else None
