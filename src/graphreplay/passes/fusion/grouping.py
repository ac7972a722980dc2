"""The fusion pass: which ops share a launch.

An op that has a rule is put off until some other instruction needs its result or overwrites its operand. Then it runs
in one launch with all other such ops that the instruction waits for. Other instructions keep their order. A matrix
product that is put off runs before the next one that needs it, with the ops that can be computed from its tiles.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from graphreplay.ir.program import Block, Buffer, Fused, Instruction, Kind, Op, Program, View, mentions
from graphreplay.passes.editing import aliased_buffers, key_of, with_blocks, with_views, written_by
from graphreplay.passes.fusion.kernels import Group
from graphreplay.passes.fusion.loop import PACK_ALIGNMENT, Split, Store
from graphreplay.passes.fusion.views import has_repeats

Lower = Callable[[Op], list[Store] | None]  # None for an op with no rule

_MOST_OPS = 96  # in a launch, which bounds the time to compile it
# Putting an op off keeps its operands allocated.
_MOST_HELD_BYTES = 16 << 20
# Up to this size, a kernel for one op gains by starting early. Beyond it, the framework's own is as good.
_MOST_BLOCKS_FOR_ONE_OP = 2048


def fuse(program: Program, lower: Lower, in_order: bool = False) -> Program:
    """Returns the same program if no two ops would share a launch.

    With `in_order`, only neighbours are fused and all their results are stored, so unknown code may run between groups.
    """
    planner = _Planner(program, lower, in_order)
    body = planner.plan(program.body)
    return dataclasses.replace(program, body=body) if planner.saves_launches else program


def is_approximate(ops: Iterable[Op]) -> bool:
    return any(each.approximation is not None for each in ops)


def without(block: Block, templates: Collection[Fused]) -> Block:
    """The ops of these groups are launched one by one again."""
    result: Block = []
    for each in block:
        if isinstance(each, Fused) and each.template in templates:
            result += each.ops
        else:
            result.append(with_blocks(each, [without(inner, templates) for inner in each.blocks]))
    return result


class _Pending:
    """The ops that are put off, each with the earlier ones that it must follow."""

    def __init__(self) -> None:
        self.after: dict[Op, set[Op]] = {}
        self._users: defaultdict[Buffer, dict[Op, bool]] = defaultdict(dict)  # since its last write, with that
        self._order: dict[Op, int] = {}

    def conflicts(self, instruction: Instruction) -> set[Op]:
        written = written_by(instruction)
        users = ((buffer, self._users.get(buffer, {})) for buffer in mentions([instruction]))
        return {op for buffer, ops in users for op, writes in ops.items() if writes or buffer in written}

    def add(self, op: Op) -> None:
        self.after[op], self._order[op] = self.conflicts(op), len(self._order)
        for buffer in mentions([op]):
            self._users[buffer][op] = False
        for buffer in written_by(op):
            self._users[buffer] = {op: True}

    def take(self, wanted: Iterable[Op]) -> list[Op]:
        """These, and all that they must follow, in order."""
        taken = self.closure(wanted)
        for op in taken:
            del self.after[op]
            for buffer in mentions([op]):
                self._users[buffer].pop(op, None)
        return taken

    def closure(self, wanted: Iterable[Op]) -> list[Op]:
        """What `take` would take."""
        found, stack = set(), list(wanted)
        while stack:
            if (op := stack.pop()) in self.after and op not in found:
                found.add(op)
                stack += self.after[op]
        return sorted(found, key=self._order.__getitem__)


class _Planner:
    def __init__(self, program: Program, lower: Lower, in_order: bool) -> None:
        self._lower, self._in_order, self._aliased = lower, in_order, aliased_buffers(program)
        self._kept = {*program.escaping, *(each.buffer for each in program.outputs), *mentions(program.body * in_order)}
        self._mentions = Counter(mentions(program.body))  # by instructions that are yet to be placed
        self._templates: dict[Hashable, Fused | Split] = {}
        self.saves_launches = False

    def plan(self, block: Block) -> Block:
        result: Block = []
        pending, made = _Pending(), {buffer for each in block for buffer in each.makes}
        held: dict[Op, int] = {}
        tiled: set[Op] = set()

        def launch(wanted: Iterable[Op]) -> None:
            ops = pending.take(wanted)
            for start in range(0, len(ops), _MOST_OPS):
                result.extend(self._launches(ops[start : start + _MOST_OPS], made))
            for op in ops:
                del held[op]
                tiled.discard(op)

        for each in block:
            if each.is_on_host:
                result.append(each)
                continue
            is_barrier = not isinstance(each, Op) or not self._aliased.isdisjoint(mentions([each]))
            if isinstance(each, Op) and not is_barrier and (stores := self._lower(each)) is not None:
                if any(store.tile for store in stores):
                    while not tiled.isdisjoint(earlier := pending.closure(pending.conflicts(each))):
                        launch(self._with_epilogues(earlier, tiled, pending, made))
                    if sum(held.values()) > _MOST_HELD_BYTES:
                        launch(list(tiled))
                    tiled.add(each)
                pending.add(each)
                held[each] = sum(x.nbytes for x in {view.buffer for view in each.operands} if x.kind is Kind.TEMPORARY)
                if self._in_order and sum(held.values()) > _MOST_HELD_BYTES:
                    launch(list(pending.after))
                continue
            is_barrier |= self._in_order or not each.is_understood
            launch(list(pending.after) if is_barrier else pending.conflicts(each))
            if sum(held.values()) > _MOST_HELD_BYTES:
                launch(list(pending.after))
            result.append(with_blocks(each, [self.plan(inner) for inner in each.blocks]))
            self._mentions.subtract((*each.makes, *(view.buffer for view in each.operands)))
        launch(list(pending.after))
        return result

    def _with_epilogues(self, ops: list[Op], tiled: set[Op], pending: _Pending, made: set[Buffer]) -> list[Op]:
        """The products among these ops, and the ops that should share their launch.

        An op with a larger result, such as a cast or a repeat, is cheaper to compute where that result is read.
        """
        products, limits, others = [op for op in ops if op in tiled], dict[Op, int](), set[Op]()
        for op in ops:
            size, inputs = sum(each.nbytes for each in op.makes), [limits[x] for x in pending.after[op] if x in limits]
            if op in tiled:
                limits[op] = size
            elif not others.isdisjoint(pending.after[op]) or (inputs and size > max(inputs)):
                others.add(op)
            elif inputs:
                limits[op] = max(inputs)
        required, chosen = set(pending.closure(products)), pending.closure(limits)[:_MOST_OPS]
        if not required.issubset(chosen):
            return products
        while isinstance(split := self._group(chosen, self._needed(chosen, made)), Split):
            later = _dependents(chosen, split.op)[split.only_dependents :]
            if not later or required.issuperset(chosen):
                return products
            if not required.isdisjoint(later):
                # Some of what leads to the products needs an earlier launch.
                earlier = [op for op in chosen if op in required and op not in later]
                return earlier or products
            chosen = [op for op in chosen if op not in later]
        return chosen

    def _needed(self, ops: list[Op], made: set[Buffer]) -> set[Buffer]:
        """`made` has the buffers that the block makes. A later round of a loop may read any other."""
        counts = Counter(mentions(ops))
        return {x for x, count in counts.items() if x in self._kept or x not in made or self._mentions[x] > count}

    def _launches(self, ops: list[Op], made: set[Buffer]) -> Block:
        result: Block = []
        stack = [ops]
        while stack:
            if not (ops := stack.pop()):
                continue
            group = self._group(ops, self._needed(ops, made))
            if isinstance(group, Split) and (group.op or group.only_dependents):
                later = (ops[group.op :] if self._in_order else _dependents(ops, group.op))[group.only_dependents :]
                # With no dependents to put off, it is the op itself that does not fit.
                if later := later or ops[group.op : group.op + 1] * bool(group.op):
                    if len(more := _with_repeats(ops, later, ops[group.op])) < len(ops):
                        later = more
                    stack += [later, [op for op in ops if op not in later]]
                    continue
            if isinstance(group, Fused):
                # An op is approximated only if that is quicker.
                saved = sum(len(op.nodes) or 1 for op in ops) - len(group.kernels) + is_approximate(ops)
                is_worthwhile = saved > 0 or sum(each.blocks for each in group.kernels) <= _MOST_BLOCKS_FOR_ONE_OP
                result += [group] if saved >= 0 and is_worthwhile else ops
                self.saves_launches |= saved > 0
            else:
                result.append(ops[0])
                stack.append(ops[1:])
            self._mentions.subtract(mentions(ops if isinstance(group, Fused) else ops[:1]))
        return result

    def _group(self, ops: list[Op], needed: set[Buffer]) -> Fused | Split:
        """Layers repeat, so the kernels are written for a template, whose buffers are just the parts that it uses."""
        parts, moved = _parts_of(ops)
        facts = tuple((part.nbytes, part.address, buffer in needed) for buffer, (part, _) in parts.items())
        key = facts, *(key_of(op, lambda buffer: buffer.number, moved) for op in ops)
        if key not in self._templates:
            copies = [with_views(op, moved) for op in ops]
            self._templates[key] = _template(copies, {parts[buffer][0] for buffer in needed}, self._lower)
        if isinstance(template := self._templates[key], Split):
            return template
        places = [(buffer, start) for buffer, (_, start) in parts.items()]
        group = group_of(ops, {places[each.number][0] for each in template.makes})
        group.template = template
        group.kernels = tuple(
            kernel._replace(arguments=tuple(x if x[0] is None else places[x[0].number] for x in kernel.arguments))
            for kernel in template.kernels
        )
        return group


def on_own_buffers(ops: list[Op]) -> list[Op]:
    moved = _parts_of(ops)[1]
    return [with_views(op, moved) for op in ops]


def template_of(ops: list[Op], lower: Lower) -> Fused | None:
    """One that stores all their results, if they can run at once."""
    copies = on_own_buffers(ops)
    return found if isinstance(found := _template(copies, set(mentions(copies)), lower), Fused) else None


def _template(ops: list[Op], needed: set[Buffer], lower: Lower) -> Fused | Split:
    stores = []
    for place, op in enumerate(ops):
        if (own := lower(op)) is None:
            return Split(place)
        stores += [dataclasses.replace(each, op=place) for each in own]
    needed |= {each.domain.buffer for each in stores if each.is_statistic and not is_approximate(ops)}
    template = group_of(ops, needed)
    template.writes = tuple(each for each in template.writes if each.buffer in needed)
    try:
        template.kernels = tuple(Group(stores, needed).kernels())
    except Split as split:
        return split.with_traceback(None)
    return template


def _dependents(ops: Sequence[Op], place: int) -> list[Op]:
    """That op, and the later ones that must follow it."""
    found, written, used = [ops[place]], written_by(ops[place]), set(mentions([ops[place]]))
    for op in ops[place + 1 :]:
        if not (written.isdisjoint(mentions([op])) and used.isdisjoint(written_by(op))):
            found.append(op)
            written |= written_by(op)
            used.update(mentions([op]))
    return found


def _with_repeats(ops: list[Op], later: list[Op], stored: Op) -> list[Op]:
    """Adds the copies that repeat heads for an attention among the `later` ops, which then need not be stored."""
    wanted = set(mentions(op for op in later if op.approximation is not None))

    def is_repeat(at: int, op: Op) -> bool:
        if op is stored or op.name != "clone" or wanted.isdisjoint(op.makes) or not has_repeats(op.operands[0]):
            return False
        return all(each in later for each in _dependents(ops, at)[1:])

    return [op for at, op in enumerate(ops) if op in later or is_repeat(at, op)] if wanted else later


def _parts_of(ops: Sequence[Op]) -> tuple[dict[Buffer, tuple[Buffer, int]], Callable[[View], View]]:
    """For each buffer, a new one for the bytes that the ops use, with where those start. And a view's place in it."""
    spans: dict[Buffer, list[int]] = {}
    for op in ops:
        for view in op.operands:
            start, end = (each - view.buffer.address for each in view.span)
            spans.setdefault(view.buffer, []).extend((start, end) if start < end else ())
        spans.update((buffer, [0, buffer.nbytes]) for buffer in op.makes)
    parts = {}
    for number, (buffer, bounds) in enumerate(spans.items()):
        start = min(bounds, default=0) // PACK_ALIGNMENT * PACK_ALIGNMENT
        size, misalignment = max(bounds, default=0) - start, buffer.address % PACK_ALIGNMENT
        parts[buffer] = Buffer(Kind.TEMPORARY, number, size, misalignment), start

    def moved(view: View) -> View:
        part, start = parts[view.buffer]
        return View(part, view.dtype, max(view.offset - start // view.dtype.itemsize, 0), *view[3:])

    return parts, moved


def group_of(ops: Sequence[Op], needed: Collection[Buffer]) -> Fused:
    """As yet without kernels."""
    made = [buffer for op in ops for buffer in op.makes]
    inner = set(made)

    def outer(found: Iterable[View]) -> tuple[View, ...]:
        return tuple(dict.fromkeys(view for view in found if view.buffer not in inner))

    return Fused(
        name="+".join(dict.fromkeys(op.name for op in ops)),
        source=ops[-1].source,
        operands=outer(view for op in ops for view in op.operands),
        reads=outer(view for op in ops for view in op.reads),
        writes=outer(view for op in ops for view in op.writes),
        makes=tuple(buffer for buffer in made if buffer in needed),
        is_understood=True,
        ops=tuple(ops),
    )
