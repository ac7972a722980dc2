"""One capture's tapes: one for each piece, and one for each body of a conditional node."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from graphreplay.frameworks.torch import private
from graphreplay.ir.picture import Picture, joined
from graphreplay.rehearsal.tape import Tape


class Tapes:
    def __init__(self) -> None:
        self._all: list[Tape] = []
        self.current = self.new()
        self._pieces = [self.current]
        self.open_untaken = 0  # bodies that are being recorded though this call would skip them

    def __len__(self) -> int:
        return sum(map(len, self._all))

    def new(self) -> Tape:
        self._all.append(Tape())
        return self._all[-1]

    def cut(self) -> Callable[[int], None]:
        ended, self.current = self.current, self.new()
        self._pieces.append(self.current)
        return ended.play

    def add_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> "_Node":
        bodies, flags = [self.new() for _ in range(branches or 1)], [choice.detach()]

        def switch() -> None:
            bodies[int(flags[0])].play(0)

        def loop() -> None:
            rounds = 0
            while flags[min(rounds, 1)] and rounds != limit:
                bodies[0].play(0)
                rounds += 1

        self.current.add_barrier(switch if branches else loop, "switch" if branches else "while")
        return _Node(self, bodies, flags, not branches)

    def shuffle(self) -> None:
        for tape in self._all:
            tape.shuffle()

    def holdings(self) -> dict[int, int]:
        return {key: size for tape in self._all for key, size in tape.holdings().items()}

    def picture(self) -> Picture:
        return joined(tape.picture() for tape in self._pieces)

    def to_dot(self) -> str:
        return "".join(tape.to_dot() for tape in self._all)


class _Node:
    def __init__(self, tapes: Tapes, bodies: list[Tape], flags: list[torch.Tensor], is_loop: bool) -> None:
        self._tapes, self._bodies, self._flags, self._is_loop = tapes, bodies, flags, is_loop

    @contextlib.contextmanager
    def body(self, index: int) -> Iterator[None]:
        tapes, choice = self._tapes, self._flags[0]
        with private.untraced():
            is_skipped = not choice if self._is_loop else int(choice) != index
        outer, tapes.current = tapes.current, self._bodies[index]
        tapes.open_untaken += is_skipped
        yield
        tapes.open_untaken -= is_skipped
        tapes.current = outer

    def again(self, flag: torch.Tensor) -> None:
        self._flags.append(flag.detach())
