"""What is kept for one signature in one Python state: the record of a warm-up, or a captured graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphreplay.function.cache.speed_check import SpeedCheck
from graphreplay.function.flow.handlers import EagerBreak, Returns
from graphreplay.function.state.found import Reach
from graphreplay.function.state.guards import Guards
from graphreplay.function.state.observed_run import ObservedRun, Slot
from graphreplay.function.state.places import reference
from graphreplay.function.state.unreachable import Holder
from graphreplay.function.state.walk import Ran, Walk
from graphreplay.function.state.watches import Change, Contents, Path, Watch
from graphreplay.function.values.containers import own_dict
from graphreplay.function.values.signature import ARRAY, FlatArgs, Roles, flatten, owner_of, summary, tokens_of
from graphreplay.ir.expr import Epilogue
from graphreplay.ir.host import HostProgram
from graphreplay.reasons import Reason, Refusal
from graphreplay.reporting.stats import CallStats
from graphreplay.reporting.summary import GraphSummary
from graphreplay.runtime.executable import Executable

EntryPoint = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@dataclass
class BackwardContext:
    """Where a backward pass finds its state: its Python can read all that the forward pass could reach."""

    own_arrays: list[Any]
    roots: list[Any]
    ran: list[Ran]
    reach: Reach


@dataclass
class ReplayCount:
    """Apart from the graph, so that its fast path can count without a cycle that would delay freeing it."""

    replays: int = 0
    last_used: int = 0

    def add(self, stats: CallStats) -> None:
        self.last_used = stats.replays = stats.replays + 1
        self.replays += 1


class Variant(Holder):
    """One Python state of a signature, with the guards that recognize it."""

    written: frozenset[Any] = frozenset()  # the slots that its call changed

    def __init__(self, walk: Walk, flat: FlatArgs, ignored: set[Any], quick: bool) -> None:
        self._unread: dict[Contents, set[Any]] = {}
        for watch in walk.watches:
            if isinstance(watch, Contents) and (unread := walk.unread(watch)):
                self._unread[watch] = unread
        self.guards = Guards([] if walk.overflowed else walk.watches, quick)
        self.ignore(ignored)
        self._held = walk.held
        # The signature has their ids, which only mean something while they live.
        self._states = [reference(owner_of(state)) for state in flat.states]
        self.codes = walk.codes
        self.state_ids = frozenset(map(id, walk.held))
        self.identities = self.state_ids.union(walk.seen, (id(owner_of(state)) for state in flat.states))
        super().__init__()

    def reached_among(self, slots: dict[Any, Slot]) -> dict[Any, Slot]:
        places = {watch.identity for watch in self.guards.watches}
        return {
            name: slot
            for name, slot in slots.items()
            if slot.place.identity in places or id(slot.place.holder) in self.state_ids
        }

    @property
    def states(self) -> list[Any]:
        """The objects among its arguments, with None for those that have died."""
        return [state() for state in self._states]

    def argument_names(self) -> set[Path]:
        """The names that start the paths into those objects."""
        holders = {id(holder) for state in self.states for holder in (state, own_dict(state)) if holder is not None}
        return {
            watch.path
            for watch in (self.guards.watches if holders else ())
            if isinstance(watch, Contents) and watch.place.identity[1] in holders
        }

    def shared_watches(self) -> list[Watch]:
        """Those that would be the same with other objects for arguments."""
        names = self.argument_names()
        return [watch for watch in self.guards.watches if _root_of(watch.path) not in names]

    def ignore(self, slots: set[Any]) -> None:
        """Stop comparing those of these attributes that its code cannot read."""
        for watch, unread in self._unread.items() if slots else ():
            watch.loose.update(key for key in unread if (watch.identity, key) in slots)
        self.guards.reset()

    def is_unread(self, change: Change) -> bool:
        return isinstance(change.watch, Contents) and change.key in self._unread.get(change.watch, ())

    def _states_live(self) -> bool:
        return all(state() is not None for state in self._states)


def _root_of(path: Path) -> Path:
    while isinstance(path, tuple):
        path = path[0]
    return path


class WarmupRecord(Variant):
    """The state at the start of a warm-up. When that state comes back, the call is captured or refused."""

    def __init__(
        self, run: ObservedRun, flat: FlatArgs, ignored: set[Any], refusal: Reason | None, returns: Returns
    ) -> None:
        walk = run.walk
        self.written = run.ownership.expectation(walk, run.changes.own)
        super().__init__(walk, flat, ignored, quick=False)
        self._roles = flat.roles
        self.refusal = refusal
        # For the capture: the code that ran, the names that it used, what the tracer saw, what eager calls returned.
        self.ran, self.reach, self.hints, self.returns = list(walk.ran.values()), walk.reach, run.tracer.found, returns
        self.is_dry = False
        # For a refusal that a capture met: the values of the variables that lead there.
        self.conditions: HostProgram | None = None
        self.carried: list[tuple[Slot, list[Any] | None]] = []

    def carry(self, slot: Slot, value: Any) -> None:
        self.carried.append((slot, tokens_of(value, self._roles)))

    def changes_foreseen(self, slots: set[Any]) -> list[Change]:
        """One for each of these slots that its guards compare, with the value that the call found on both sides."""
        places = {identity for identity, _ in slots}
        return [
            Change(watch, key, value, value)
            for watch in self.guards.watches
            if isinstance(watch, Contents) and watch.identity in places
            for key, value in watch.expected.items()
            if key not in watch.loose and (watch.identity, key) in slots
        ]

    def matches(self, flat: FlatArgs) -> bool:
        if self._states and not self._states_live():
            return False
        if self.conditions and not self.conditions.admits(flat.variables):
            return False
        # The guards come last, since they are cheap only while they fail.
        return self.reshaped() is None and self.guards.hold()

    def reshaped(self) -> Slot | None:
        """The first carried state that no longer has the form in which the call found it."""
        return next((slot for slot, tokens in self.carried if tokens_of(slot.get(), self._roles) != tokens), None)


class CacheEntry(Variant):
    """A captured call, and all that must be true for a replay to equal the plain call."""

    def __init__(
        self,
        walk: Walk,
        flat: FlatArgs,
        ignored: set[Any],
        slots: Sequence[Slot],
        whole: FlatArgs,
        executable: Executable,
        epilogue: Epilogue,
        eager_breaks: dict[int, EagerBreak],
        host: HostProgram,
    ) -> None:
        super().__init__(walk, flat, ignored, quick=True)
        self.slots = slots
        self.unguarded_slots = slots  # with those of its variables
        self.slot_tokens = whole.tokens if slots else []
        self._slot_states = whole.states if slots else []  # held, since the tokens have their ids
        # An argument that is also state was captured as itself, so it must be that object again, and no other may be.
        self._pinned = [value if id(value) in self.state_ids else None for value in whole.objects]
        self.state_arrays = walk.reached_arrays
        self.has_pins = any(value is not None for value in self._pinned)
        self.executable, self.epilogue = executable, epilogue
        self.host, self.variable_positions = host or None, flat.variable_positions
        self.finish = host.around(epilogue) if host else epilogue.compile()
        self.drops_its_slots = False  # it replaces all its carried state without reading it, as a step does gradients
        self.number = 0
        self.count = ReplayCount()
        self.speed_check: SpeedCheck | None = None
        self.fast_path: EntryPoint | None = None
        self.wants_fast_path = True  # until one has been tried
        self.backward_context: BackwardContext | None = None
        self.backward_engine: Any = None
        self.is_pure = executable.is_pure and not epilogue.effects and not eager_breaks
        # With graph breaks: the outcomes that it was captured for, and the warm-up of a call that had others.
        outcomes = enumerate(executable.breaks.outcomes if executable.breaks else ())
        self.path = tuple(
            eager_breaks[index].outcome if index in eager_breaks else outcome for index, outcome in outcomes
        )
        self.next_path: WarmupRecord | None = None
        self.eager_breaks, self.is_likeliest = eager_breaks, False
        self.containers = [index for index, each in enumerate(whole.objects) if flat.roles.of(each) is not ARRAY]
        self.paddings: dict[str, Any] = {}  # what the checks of its padding have found, by the specs that they used
        self.facts: dict[str, str] = {}
        self.cause = ""

    def flatten(self, values: Sequence[Any], roles: Roles) -> FlatArgs:
        """For the arguments of a call that has this graph's signature."""
        flat = flatten(values, roles, self.variable_positions)
        flat.vary(self.variable_positions)
        return flat

    def bind(self, flat: FlatArgs) -> FlatArgs | None:
        """The call with its implicit arguments, if this graph fits it."""
        if (self._states and not self._states_live()) or not self.guards.hold():
            return None
        return self.bind_unguarded(flat)

    def bind_unguarded(self, flat: FlatArgs) -> FlatArgs | None:
        if self.slots:
            states = flat.states
            try:
                flat = flat.extended([slot.get() for slot in self.slots])
            except Refusal:
                return None
            if flat.tokens != self.slot_tokens:
                return None
            flat.states = states
        if self.has_pins:
            for value, pinned in zip(flat.objects, self._pinned, strict=True):
                if (value if id(value) in self.state_ids else None) is not pinned:
                    return None
        elif not self.state_ids.isdisjoint(flat.positions):
            return None
        if self.executable.checks_inputs and not self.executable.accepts(flat.arrays):
            return None
        return flat if self.host is None or self.host.begin(flat.variables, flat.arrays, flat.positions) else None

    def run(self, flat: FlatArgs) -> Any:
        return self.finish(flat.arguments(), self.executable.run(flat.arrays))

    def holdings(self) -> dict[int, int]:
        return self.executable.holdings() | (self.backward_engine.table.holdings() if self.backward_engine else {})

    def summary(self) -> GraphSummary:
        executable, backward = self.executable, self.backward_engine
        backward_graphs = [each for _, each in backward.table.graphs()] if backward else []
        return GraphSummary(
            self.number,
            summary(self.facts),
            self.cause,
            executable.nodes,
            self.count.replays,
            executable.passes,
            backward.stats.replays if backward else 0,
            executable.picture(),
            backward_graphs[0].executable.picture() if backward_graphs else (),
        )
