"""Integer expressions for positions in arrays. They are simplified, so equal positions tend to read alike."""

import math
from collections.abc import Iterable
from typing import NamedTuple


class _Atom(NamedTuple):
    """A variable, or `of / unit % base`. It is never negative."""

    text: str
    high: int
    of: "Index | None" = None
    unit: int = 1
    base: int = 0  # 0 for no remainder


class Index:
    """A constant plus multiples of atoms. Its text is C++. `low` and `high` bound its value."""

    __slots__ = ("constant", "high", "low", "terms", "text")

    def __init__(self, constant: int = 0, terms: Iterable[tuple[_Atom, int]] = ()) -> None:
        self.constant = constant
        self.terms = sorted(((atom, factor) for atom, factor in terms if factor), key=lambda x: (-x[1], x[0].text))
        self.low = constant + sum(atom.high * factor for atom, factor in self.terms if factor < 0)
        self.high = constant + sum(atom.high * factor for atom, factor in self.terms if factor > 0)
        parts = [atom.text if factor == 1 else f"{atom.text} * {factor}" for atom, factor in self.terms]
        self.text = " + ".join(parts + [str(constant)] * bool(constant or not parts))

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: "Index | int") -> "Index":
        return total([self, other if isinstance(other, Index) else Index(other)])

    def __sub__(self, other: int) -> "Index":
        return Index(self.constant - other, self.terms)

    def __mul__(self, scale: int) -> "Index":
        return Index(self.constant * scale, ((atom, factor * scale) for atom, factor in self.terms))

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = self._divided(divisor)
        if rest.high < divisor:
            return whole
        if split := rest._factored(divisor):
            return whole + split[1] // (divisor // split[0])
        atom = rest._only_atom()
        if atom is not None and atom.of is not None and atom.base % divisor == 0:
            return whole + _digit(atom.of, atom.unit * divisor, atom.base // divisor)
        return whole + _digit(rest, divisor, 0)

    def __mod__(self, divisor: int) -> "Index":
        rest = self._divided(divisor)[1]
        if rest.high < divisor:
            return rest
        if split := rest._factored(divisor):
            return split[1] % (divisor // split[0]) * split[0] + split[2]
        atom = rest._only_atom()
        if atom is not None and atom.of is not None and atom.base % divisor == 0:
            return _digit(atom.of, atom.unit, divisor)
        return _digit(rest, 1, divisor)

    def _divided(self, divisor: int) -> "tuple[Index, Index]":
        """`whole` and `rest`, of which this is `whole * divisor + rest`. The rest is never negative."""
        terms = [
            (atom, factor, factor // divisor if factor > 0 else -(-factor // divisor)) for atom, factor in self.terms
        ]
        rest = Index(self.constant, ((atom, factor - quotient * divisor) for atom, factor, quotient in terms))
        whole = Index(rest.low // divisor, ((atom, quotient) for atom, _, quotient in terms))
        return whole, rest - whole.constant * divisor

    def _factored(self, divisor: int) -> "tuple[int, Index, Index] | None":
        """A factor of the divisor, with the quotient and the remainder, if they need no division."""
        for factor in sorted({math.gcd(each, divisor) for _, each in self.terms} - {1}, reverse=True):
            whole, rest = self._divided(factor)
            if rest.high < factor:
                return factor, whole, rest
        return None

    def _only_atom(self) -> _Atom | None:
        return self.terms[0][0] if not self.constant and [factor for _, factor in self.terms] == [1] else None

    def variables(self) -> set[str]:
        return {name for atom, _ in self.terms for name in ({atom.text} if atom.of is None else atom.of.variables())}


def variable(name: str, size: int) -> Index:
    """One that is below `size`."""
    return Index(0, [(_Atom(name, size - 1), int(size > 1))])


def _digit(of: Index, unit: int, base: int) -> Index:
    base = base if of.high // unit >= base else 0
    if unit == 1 and not base:
        return of
    text = f"quotient<{unit}>({of})" if unit > 1 else of.text
    text = f"modulo<{base}>({text})" if base else text
    high = base - 1 if base else of.high // unit
    return Index(0, [(_Atom(text, high, of, unit, base), int(high > 0))])


def total(parts: Iterable[Index]) -> Index:
    """Neighbouring digits of one number join again, as `i / 8 * 8 + i % 8` does."""
    constant, atoms, factors = 0, dict[str, _Atom](), dict[str, int]()
    for part in parts:
        constant += part.constant
        for atom, factor in part.terms:
            atoms[atom.text], factors[atom.text] = atom, factors.get(atom.text, 0) + factor
    digits = {(x.of.text, x.unit, factors[text]): x for text, x in atoms.items() if x.of is not None and factors[text]}
    for (number, unit, factor), low in digits.items():
        if low.of is not None and (high := digits.get((number, unit * low.base, factor * low.base))):
            others = ((atoms[text], each) for text, each in factors.items() if text not in (low.text, high.text))
            return total([Index(constant, others), _digit(low.of, unit, low.base * high.base) * factor])
    return Index(constant, ((atoms[text], factor) for text, factor in factors.items()))
