"""Checking, before each replay, that all watched state is as the capture found it."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from graphreplay.backend import Words
from graphreplay.function.state.places import Attributes, Members
from graphreplay.function.state.watches import Change, Contents, Variables, Watch
from graphreplay.memory_words import gatherer

_chain = itertools.chain.from_iterable


class _Stage:
    """Words that are read in one gather."""

    def __init__(self, addresses: list[int], owners: list[Watch]) -> None:
        self.owners = owners
        self.gather = gatherer(addresses)
        self.expected: bytes = self.gather().tobytes()


class _Dicts:
    """Compares many dicts in a few passes, where their words are not known."""

    def __init__(self, watches: list[Contents]) -> None:
        self.watches = watches
        self._dicts = [watch.place.holder for watch in watches]
        self._lengths = list(map(len, self._dicts))
        self._filled = [each for each in self._dicts if each]
        self._keys = list(_chain(self._filled))
        self._values = list(_chain(map(dict.values, self._filled)))

    def unchanged(self) -> bool:
        try:
            return (
                list(map(len, self._dicts)) == self._lengths
                and all(map(operator.is_, _chain(map(dict.values, self._filled)), self._values))
                and all(map(operator.is_, _chain(self._filled), self._keys))
            )
        except RuntimeError:  # another thread resized one
            return False


class Guards:
    """Asks the watches, but skips those whose words in memory are the same as when they last held.

    It is not thread-safe: its owner holds a lock.
    """

    def __init__(self, watches: Sequence[Watch], quick: bool) -> None:
        self.watches = watches
        self._still_fails: Callable[[], bool] | None = None
        self._quick = quick
        self._noisy: set[Watch] = set()  # their words change for no reason that matters
        self._armed = False
        self._stages: list[_Stage] = []
        self._dicts: _Dicts | None = None
        self._direct: Sequence[Watch] = watches

    def hold(self) -> bool:
        # What failed last time usually fails again, which makes a miss cheap.
        if self._still_fails is not None:
            if self._still_fails():
                return False
            self._still_fails = None
        if not self._armed:
            return self._arm()
        for stage in self._stages:
            now = stage.gather().tobytes()
            if now != stage.expected and not self._accept_new_words(stage, now):
                return self._still_fails is None and self._arm()
        if self._dicts is not None and not self._dicts.unchanged():
            return self._arm()
        return not self._direct or self._all_hold(self._direct)

    def hold_anew(self) -> bool:
        """Like `hold`, for when a watch has been told to ignore more keys."""
        self.reset()
        return self._arm()

    def reset(self) -> None:
        """The next check asks every watch."""
        self._armed, self._still_fails = False, None

    @property
    def failed_last_time(self) -> bool:
        return self._still_fails is not None

    def changes(self) -> list[Change]:
        return [change for watch in self.watches for change in _changes_of(watch)]

    def forget(self, watch: Watch) -> None:
        self.watches = [each for each in self.watches if each is not watch]
        self.reset()

    def speed_up(self) -> None:
        """Worth it once the guards are known to be checked often."""
        if not self._quick:
            self._quick, self._armed = True, False

    def _all_hold(self, watches: Sequence[Watch]) -> bool:
        for watch in watches:
            try:
                if not watch.holds():
                    self._still_fails = watch.failure_test()
                    return False
            except Exception:  # State that can no longer be read has changed.
                self._still_fails = lambda: False
                return False
        return True

    def _accept_new_words(self, stage: _Stage, now: bytes) -> bool:
        """Accept new words if their watches still hold. If it is False and no watch failed, `_arm` must run again."""
        moved = np.flatnonzero(np.frombuffer(now, np.uint64) != np.frombuffer(stage.expected, np.uint64))
        suspects = list(dict.fromkeys(stage.owners[index] for index in moved.tolist()))
        if not self._all_hold(suspects):
            return False
        # A new pointer cannot be trusted: its object is not held, so another may come to have its address.
        noisy = [watch for watch in suspects if not watch.versioned or isinstance(watch, Variables)]
        self._noisy.update(noisy)
        stage.expected = now
        return not noisy

    def _arm(self) -> bool:
        self._armed = False
        if not self._all_hold(self.watches):
            return False
        if not self._quick:
            return True
        located: dict[Watch, Words] = {}
        dicts: list[Contents] = []
        direct: list[Watch] = []
        for watch in self.watches:
            steady = watch not in self._noisy and not (isinstance(watch, Contents) and watch.loose)
            found = watch.words() if steady and _is_exact(watch) else None
            if found is not None:
                located[watch] = found
            elif steady and type(watch) is Contents and type(watch.place.holder) in (dict, OrderedDict):
                dicts.append(watch)
            else:
                direct.append(watch)
        self._stages = _stages_of(located)
        self._dicts = _Dicts(dicts) if dicts else None
        self._direct = direct
        # Asked again, in case another thread changed something before its words were read.
        self._armed = self._all_hold(self.watches)
        return self._armed


def _changes_of(watch: Watch) -> list[Change]:
    try:
        loose = watch.loose if isinstance(watch, Contents) else ()
        return [] if watch.holds() else [change for change in watch.changes() if change.key not in loose]
    except Exception:
        return []


def _is_exact(watch: Watch) -> bool:
    """Whether its pointers lead to the very objects that the watch holds, not just to equal ones."""
    if not isinstance(watch, Contents) or watch.versioned:
        return True
    current, expected = watch.place.read(), watch.expected
    if isinstance(watch.place, Members):
        return all(map(operator.is_, current, expected))
    if isinstance(watch, Variables):
        return all(value is expected.get(name) for name, value in current.items())
    has_its_keys = not isinstance(watch.place, Attributes) or all(map(operator.is_, current, expected))
    return has_its_keys and all(map(operator.is_, current.values(), expected.values()))


def _stages_of(located: dict[Watch, Words]) -> list[_Stage]:
    stages = []
    for depth in range(max(map(len, located.values()), default=0)):
        pairs = sorted(
            ((address, watch) for watch, found in located.items() if depth < len(found) for address in found[depth]),
            key=operator.itemgetter(0),
        )
        if pairs:
            stages.append(_Stage([address for address, _ in pairs], [watch for _, watch in pairs]))
    return stages
