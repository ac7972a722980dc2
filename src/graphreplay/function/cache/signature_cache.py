"""The warm-up records and graphs of one signature, and which of its state to carry, ignore or give up on."""

import math
import operator
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from graphreplay.function.cache.budget import Budget, PathBudget
from graphreplay.function.cache.entries import CacheEntry, Variant, WarmupRecord
from graphreplay.function.cache.probe import Probe, probe_for
from graphreplay.function.cache.variables import VariableSlots
from graphreplay.function.state.code import blame
from graphreplay.function.state.observed_run import Slot
from graphreplay.function.state.places import Linked
from graphreplay.function.state.watches import WHOLE, Change, Contents, Path, spell
from graphreplay.function.values.constants import is_constant_type, is_exact
from graphreplay.function.values.containers import ContainerType
from graphreplay.function.values.signature import ARRAY, FlatArgs, Roles, describe, differences, tokens_of, try_flatten
from graphreplay.reasons import Reason

_SLOW_CALLS = 16
_WARMUPS_KEPT = 5
_DEEPEST_NEW_OBJECT = 4
_CHANGES_TO_LOOSEN, _MOST_CHANGE_COUNTS = 3, 10_000


class _Move(NamedTuple):
    """Of a number, or of the size of a container or of carried data."""

    end: float
    grew: bool

    def follows(self, earlier: "_Move | None") -> bool:
        """A counter that is reset between the calls ends in the same place."""
        return earlier is not None and self.grew == earlier.grew and self.end != earlier.end


_Directions = dict[Any, _Move]  # by slot


class SignatureCache:
    def __init__(
        self, roles: Roles, family: int, instance: Callable[[], Any], has_variables: bool, volatile: set[Any]
    ) -> None:
        """`volatile` has the slots that keep changing between calls. All signatures of a function share it."""
        self._roles, self.family, self._instance, self._volatile = roles, family, instance, volatile
        self.budget = Budget(_SLOW_CALLS, cycle=_WARMUPS_KEPT)
        self.token = object()  # stands for the signature where it must not be kept alive
        self.probe: Probe | None = None  # reads the state that keeps changing
        self.graphs: list[CacheEntry] = []
        self.warmups: list[WarmupRecord] = []
        self.latest: Variant | None = None
        self._replays_of_dropped = 0
        self.failures = 0
        self.has_run_plainly = False
        self._has_lost_objects = False  # its state once held an object that it no longer does
        self._lost_before: set[Any] = set()  # the slots for which its latest variant was last forgotten
        self.paths = PathBudget()
        self.obstacle: Reason | None = None
        self.carried: dict[Any, Slot] = {}
        self.variables = VariableSlots(roles, has_variables, volatile)
        self.ignored: set[Any] = set()
        self.cause = ""  # why the latest call fitted no variant
        self.culprit: Path = ""  # the state that this is about, if any
        self.last_reason: Reason | None = None  # the reason to give once the budget is spent
        self._change_counts: Counter[Any] = Counter()
        self._drift: _Directions = {}  # of the call's own writes
        self._outside_drift: _Directions = {}  # of the changes between calls
        self._unsettled_calls = 0
        self._reset_by_caller: frozenset[Any] = frozenset()  # slots that the call writes, and then finds as they were

    @property
    def is_untried(self) -> bool:
        return not (self.latest or self.last_reason or self.replays)

    @property
    def replays(self) -> int:
        return self._replays_of_dropped + sum(graph.count.replays for graph in self.graphs)

    def fitting_graph(self, flat: FlatArgs) -> tuple[CacheEntry, FlatArgs] | tuple[None, None]:
        for graph in self.graphs:
            bound = graph.bind(flat)
            if bound is not None:
                return graph, bound
        return None, None

    def allows_slow_call(self, flat: FlatArgs, plain_calls: int, raised_at: int) -> bool:
        """`raised_at` is the number of the latest plain call that raised."""
        reading, was_spent = None, self.budget.is_spent
        if was_spent and self.last_reason is not None and self.last_reason.kind == "raises":
            reading = raised_at
        elif was_spent and self.probe is not None:
            reading = self.probe.read(flat, self._instance())
        if not self.budget.allows(self.replays, plain_calls, reading):
            return False
        if was_spent and reading is not None:
            self._unsettled_calls, self._outside_drift = 0, {}
        return True

    def inherit_probe(self, reason: Reason, probe: Probe, patience: int) -> None:
        """This state never settled for a similar signature."""
        self.last_reason, self.probe = reason, probe
        self.budget.start_spent(patience)

    def add_warmup(self, record: WarmupRecord) -> None:
        self._expect_changes(record)
        self.warmups = [record, *self.warmups[: _WARMUPS_KEPT - 1]]
        self.latest = record

    def _expect_changes(self, record: WarmupRecord) -> None:
        """A rare signature, such as an epoch's last batch, would take many epochs to learn what others know."""
        for change in record.changes_foreseen(self._volatile):
            if record.is_unread(change) or not self.variables.take(change, record, is_own=False):
                self._loosen(change, record)
        record.ignore(self.ignored)

    def matching_warmup(self, flat: FlatArgs) -> WarmupRecord | None:
        for record in self.warmups:
            if record.matches(flat):
                if record.refusal is not None:
                    record.guards.speed_up()
                    self.latest = record
                    self.settled()
                return record
        return None

    def forget_dry_refusals(self) -> None:
        """A real call can do what a dry run could not."""
        self.warmups = [each for each in self.warmups if not (each.is_dry and each.refusal)]

    def refuse(self, record: WarmupRecord, reason: Reason) -> None:
        record.refusal = self.last_reason = reason
        self.add_warmup(record)
        self.settled()

    def prepare_capture(self, record: WarmupRecord) -> None:
        """Carry the state of the model that the warm-up saw, and not that of others."""
        if self._has_lost_objects:
            own = {(slot.place.identity, slot.key): slot for slot, _ in record.carried}
            self.carried = record.reached_among(self.carried | own)

    def forget(self, variant: Variant) -> None:
        if isinstance(variant, CacheEntry):
            self.drop(variant)
        self.warmups = [each for each in self.warmups if each is not variant]
        if self.latest is variant:
            # No miss will show what has changed since. For a rare signature, that may be so each time.
            lost = {change.slot for change in variant.guards.changes() if lost_objects(change)}
            self._volatile |= lost & self._lost_before
            self.latest, self._lost_before = None, lost

    def drop(self, graph: CacheEntry) -> None:
        if graph not in self.graphs:
            return
        self.graphs = [other for other in self.graphs if other is not graph]
        self._replays_of_dropped += graph.count.replays
        if self.latest is graph:
            self.latest, self.cause = None, "its earlier graph had been dropped to make room"

    def give_up(self, reason: Reason, plain_calls: int) -> None:
        """Drop the graphs that have breaks, and capture no more until the budget's next pause ends."""
        for graph in [graph for graph in self.graphs if graph.path]:
            graph.is_likeliest = False
            self.drop(graph)
        self.warmups, self.last_reason, self.paths.reason, self.probe = [], reason, None, None
        self.budget.allows(self.replays, plain_calls)
        self.budget.exhaust()

    def settled(self) -> None:
        self._unsettled_calls = 0
        self._drift, self._outside_drift = {}, {}

    def learn_from_writes(self, writes: list[Change], variant: Variant, older: set[int]) -> None:
        """A rebound array is carried from now on. A counter, or a growing array or container, will never repeat."""
        if self._has_lost_objects:
            self.carried = variant.reached_among(self.carried)
            if isinstance(variant, WarmupRecord):
                kept = set(map(id, self.carried.values()))
                variant.carried = [each for each in variant.carried if id(each[0]) in kept]
        for change in writes:
            if type(change.old) is type(change.new) and change.key is not WHOLE:
                self._note_new_objects(change.old, change.new, older)
        writes = [change for change in writes if not self.variables.take(change, variant, is_own=True)]
        self._stop_carrying_variables(variant)
        rebound = [change for change in writes if self._can_carry(change)]
        # Arrays that only trade places come round again, and then need no copies.
        if any(id(change.new) not in older for change in rebound):
            for change in rebound:
                self._carry(change, variant)
        lasting = [each for each in writes if each.slot not in self.carried and each.slot not in self._reset_by_caller]
        drifting, self._drift = self._drifting(writes, self._drift)
        if not drifting and self.has_run_plainly:
            # What grows only once has done so by now.
            grown = {slot for slot, move in self._drift.items() if move.grew}
            drifting = [change for change in writes if change.slot in grown and self._was_extended(change)]
        if drifting or lasting:
            self._blame((drifting or lasting)[0], variant, "each call changes state that it depends on")
        if drifting:
            # The call makes this change itself, so one call without it shows that it has ended.
            self.budget.retry_promptly()
        self._unsettled_calls += 1
        if drifting or self._unsettled_calls > _WARMUPS_KEPT:
            self.budget.exhaust()

    def _stop_carrying_variables(self, variant: Variant) -> None:
        for name in self.carried.keys() & self.variables.slots.keys():
            slot = self.carried.pop(name)
            if isinstance(variant, WarmupRecord):
                variant.carried = [each for each in variant.carried if each[0] is not slot]

    def _note_new_objects(self, old: Any, new: Any, older: set[int]) -> None:
        """An object that the call made in the place of another of its class is data, and so are such objects in it."""
        for _ in range(_DEEPEST_NEW_OBJECT):
            before, after = (try_flatten([each], self._roles) for each in (old, new))
            pairs = zip(before.states, after.states, strict=False) if before and after else ()
            classes = {type(b) for a, b in pairs if type(a) is type(b) and a is not b and id(b) not in older}
            if not [cls for cls in classes if self._roles.treat_as_data(cls)]:
                break

    def learn_from_miss(self) -> bool:
        """See what changed since the latest variant. True if a variant was loosened, and may match now."""
        variant = self.latest
        if variant is None:
            return False
        changes = variant.guards.changes()
        if isinstance(variant, WarmupRecord):
            self._reset_by_caller = variant.written - {change.slot for change in changes}
        self.cause = self.why_no_fit(variant, changes)
        self.culprit = changes[0].path if changes else next((each.path for each in self.variables.slots.values()), "")
        if changes and (how := self.variables.how_fixed(changes[0], variant)):
            self.cause += f", and {how}"
        if not changes:
            self.last_reason = blame("changing_state", f"its state keeps changing: {self.cause}", "", variant.codes)
            slot = variant.reshaped() if isinstance(variant, WarmupRecord) else None
            self.probe = probe_for(variant, self._instance(), slot.path, slot.place, slot.key) if slot else None
            return False
        written, take = variant.written, self.variables.take
        if isinstance(variant, CacheEntry):
            # It may take a way that no warm-up has taken, such as that of every third call.
            outside = [each for each in changes if each.slot not in written or not take(each, variant, is_own=True)]
            self._stop_carrying_variables(variant)
        else:
            outside = [each for each in changes if each.slot not in written]
        self._has_lost_objects |= any(lost_objects(change) and not self._is_gradient(change) for change in changes)
        if len(self._change_counts) > _MOST_CHANGE_COUNTS:
            self._change_counts.clear()
        if len(self._volatile) > _MOST_CHANGE_COUNTS:
            self._volatile.clear()
        count = len(outside)
        outside = [each for each in outside if variant.is_unread(each) or not take(each, variant, is_own=False)]
        loosened = len(outside) < count and isinstance(variant, WarmupRecord)
        ignored = len(self.ignored)
        for change in outside:
            # Changing twice in a row is proof enough that it will go on.
            is_proved = self._unsettled_calls or self._is_gradient(change) or self._is_equal_copy(change)
            self._change_counts[change.slot] += _CHANGES_TO_LOOSEN if is_proved else 1
            if self._change_counts[change.slot] >= _CHANGES_TO_LOOSEN and self._loosen(change, variant):
                loosened = True
            elif change is outside[0]:
                self._blame(change, variant, "state that it depends on keeps changing")
        if len(self.ignored) > ignored:
            for each in {variant, *self.graphs, *self.warmups}:
                each.ignore(self.ignored)
        drifting, self._outside_drift = self._drifting(outside, self._outside_drift)
        if read := [change for change in drifting if not variant.is_unread(change)]:
            self._blame(read[0], variant, "state that it depends on keeps changing")
            self.budget.exhaust()
        return loosened

    def _drifting(self, changes: list[Change], before: _Directions) -> tuple[list[Change], _Directions]:
        """The changes that go the same way as last time, as a counter's do, and the directions of all."""
        now = {change.slot: move for change in changes if (move := self._move(change)) is not None}
        return [each for each in changes if each.slot in now and now[each.slot].follows(before.get(each.slot))], now

    def _loosen(self, change: Change, variant: Variant) -> bool:
        if is_unread := variant.is_unread(change):
            self.ignored.add(change.slot)
        elif self._can_carry(change):
            self._carry(change, variant)
        else:
            return False
        self._volatile.add(change.slot)
        return is_unread or isinstance(variant, WarmupRecord)

    def _can_carry(self, change: Change) -> bool:
        if change.key is WHOLE or change.key in ("__dict__", "__class__"):
            return False
        if _is_linked(change):
            return self._is_gradient(change)
        return self._is_data(change.old) and self._is_data(change.new)

    def _is_gradient(self, change: Change) -> bool:
        """A gradient is None or an array, in turns."""
        values = [each for each in (change.old, change.new) if each is not None]
        return _is_linked(change) and all(self._roles.of(each) is ARRAY and self._is_data(each) for each in values)

    def _is_equal_copy(self, change: Change) -> bool:
        """Whether plain values were replaced by equal ones, as `names = list(names)` does. Carrying those is cheap."""
        if not self._can_carry(change):
            return False
        old, new = (try_flatten([each], self._roles) for each in (change.old, change.new))
        return bool(old and new and not new.arrays and old.tokens == new.tokens)

    def _is_data(self, value: Any) -> bool:
        role = self._roles.of(value)
        return self._roles.describe(value) is not None if role is ARRAY else type(role) is ContainerType

    def _carry(self, change: Change, variant: Variant) -> None:
        assert isinstance(change.watch, Contents)
        if change.slot not in self.carried:
            slot = self.carried[change.slot] = Slot(change.watch.place, change.key, change.path)
            if isinstance(variant, WarmupRecord):
                change.watch.loose.add(change.key)
                variant.carry(slot, change.old)

    def _blame(self, change: Change, variant: Variant, summary: str) -> None:
        text, watch = str(change), change.watch
        if change.slot in self.carried:
            before, after = (tokens_of(each, self._roles) for each in (change.old, change.new))
            text = self._difference(before, after, [spell(change.path)]) or text
        if how := self.variables.how_fixed(change, variant):
            text += f", and {how}"
        self.last_reason = blame("changing_state", f"{summary}: {text}", change.path, variant.codes)
        # State that is about to be ignored or carried may go on changing without harm.
        is_lasting = not variant.is_unread(change) and (change.slot in self.carried or not self._can_carry(change))
        self.probe = None
        if not isinstance(watch, Contents):
            self.probe = None if watch.sample() is None else Probe(watch, (), is_portable=False)
        elif is_lasting and (change.key is not WHOLE or _changes_its_end(change)):
            self.probe = probe_for(variant, self._instance(), change.path, watch.place, change.key)

    def _move(self, change: Change) -> _Move | None:
        if change.key is WHOLE:
            old, new = (0, 0) if change.old is None else (len(change.old), len(change.new))
        elif type(change.old) in (int, float) and type(change.new) in (int, float):
            old, new = change.old, change.new
        elif change.slot in self.carried and change.old is not None and change.new is not None:
            old, new = self._size(change.old), self._size(change.new)
        else:
            return None
        return None if old == new else _Move(new, new > old)

    def _was_extended(self, change: Change) -> bool:
        """Whether a carried array grew along one axis, as a cache does."""
        if not all(self._roles.of(each) is ARRAY for each in (change.old, change.new)):
            return False
        old, new = change.old.shape, change.new.shape
        return len(old) == len(new) and 0 not in old and sum(map(operator.ne, old, new)) == 1

    def _size(self, data: Any) -> int:
        flat = try_flatten([data], self._roles)
        return 0 if flat is None else len(flat.tokens) + sum(math.prod(array.shape) for array in flat.arrays)

    def why_no_fit(self, variant: Variant, changes: list[Change]) -> str:
        if changes:
            return str(changes[0]) + (f" (and {len(changes) - 1} more changes)" if len(changes) > 1 else "")
        slots: list[Slot] = []
        before: list[Any] = []
        if isinstance(variant, CacheEntry):
            if unmet := [meaning for meaning, holds in variant.executable.conditions.items() if not holds()]:
                return unmet[0]
            slots, before = list(variant.slots), variant.slot_tokens
        elif isinstance(variant, WarmupRecord):
            slots = [slot for slot, tokens in variant.carried if tokens]
            before = [token for _, tokens in variant.carried for token in tokens or ()]
        after = tokens_of(tuple(slot.get() for slot in slots), self._roles)
        found = self._difference(before, after and after[1:], [spell(slot.path) for slot in slots])
        if not found and (variant.host if isinstance(variant, CacheEntry) else self.variables.slots):
            names = " or ".join(spell(slot.path) for slot in list(self.variables.slots.values())[:3])
            return "a changing value took it another way" + f" ({names})" * bool(names)
        return found or "its arguments share memory, with each other or with its state, in a new way"

    def _difference(self, before: list[Any] | None, after: list[Any] | None, names: list[str]) -> str:
        if before is None or after is None:
            return ""
        found = differences(*(describe(tokens, names, self._roles.arrays) for tokens in (before, after)))
        return found[0] if found else ""


def _is_linked(change: Change) -> bool:
    return isinstance(change.watch, Contents) and isinstance(change.watch.place, Linked)


def _changes_its_end(change: Change) -> bool:
    """Whether a probe would show this change of a whole container."""
    if len(change.old) != len(change.new):
        return True
    old, new = (next(reversed(each), None) for each in (change.old, change.new))
    return is_exact(old) and is_exact(new) and old != new and isinstance(change.watch.place.holder, dict)  # type: ignore[attr-defined]


def lost_objects(change: Change) -> set[int]:
    """The ids of the objects that would have to come back for the change to be undone."""
    return _identities(change.old, change.key is WHOLE) - _identities(change.new, change.key is WHOLE)


def _identities(value: Any, is_whole: bool) -> set[int]:
    pending = [*value, *value.values()] if is_whole and value is not None else [value]
    found = set()
    while pending:
        # An equal tuple or method serves as well as the same one.
        if issubclass(type(value := pending.pop()), tuple):
            pending.extend(tuple.__iter__(value))
        elif type(value) is MethodType:
            pending.append(value.__self__)
        elif not is_constant_type(type(value)):
            found.add(id(value))
    return found
