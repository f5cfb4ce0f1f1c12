"""Dimensions: integers, or polynomials over symbols and a few integer functions.

The same algebra serves tensor sizes, guard conditions (a condition is 0 or 1) and the index arithmetic of generated
code. Expressions are kept in a canonical form, so `==` compares structure, and a result that does not depend on any
symbol is a plain `int`. `a % b` is stored as `a - b * (a // b)`, which lets the digits of a reshaped index cancel.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from fuseline.ir.lazy import lazy

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]

LARGEST_SIZE = 2**48  # No address space holds more, and it keeps a size below ONNX's "to the end" of 2**63 - 1.


class Expr:
    """A sum of integer multiples of products of atoms. `terms` is in the order that `terms_of` gives.

    Most expressions are steps on the way to another, so what follows from the terms is worked out when first asked for.
    """

    __array_ufunc__ = None  # Makes a NumPy integer on the left defer to the reflected operators.

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of '{self}' is not known until run time")

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and not other:
            return self
        return _add_multiple(self, other, 1) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            if not _is_dim(other):
                return NotImplemented
            if (factor := operator.index(other)) in (0, 1):
                return self if factor else 0
            return _from_ordered({monomial: coefficient * factor for monomial, coefficient in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for right, scale in other.terms.items():
            for left, coefficient in self.terms.items():
                monomial = tuple(sorted(left + right, key=_text)) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + coefficient * scale
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return _add_multiple(self, other, -1) if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other) if _is_dim(other) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    @lazy
    def text(self) -> str:
        pieces = []
        for monomial, coefficient in self.terms.items():
            factors = list(map(_text, monomial))
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            pieces.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        text = " ".join(pieces)
        return text[2:] if text[0] == "+" else "-" + text[2:]

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        return _NO_SYMBOLS.union(*[atom.symbols for monomial in self.terms for atom in monomial])

    @lazy
    def interval(self) -> Interval:
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.terms.items():
            term: Interval = (coefficient, coefficient)
            for atom in monomial:
                term = _multiply_intervals(term, atom.interval)
            low, high = low + term[0], high + term[1]
        return low, high


class Atom(Expr):
    """An expression that the polynomial arithmetic does not look into."""

    def __init__(self, text: str, interval: Interval) -> None:
        self.text = text
        self.interval = interval

    @lazy
    def terms(self) -> Mapping[Monomial, int]:  # type: ignore[override]
        return {(self,): 1}

    def __getstate__(self) -> dict[str, Any]:
        # These two hold the atom itself as a key, which cannot be hashed until it has been read back.
        return {name: value for name, value in vars(self).items() if name not in ("terms", "symbols")}


class Symbol(Atom):
    """An integer that is known only at run time. Symbols of one name are the same symbol.

    `hint` is its value in the call being compiled; a symbol that comes from computed data has none. `below` is an
    exclusive upper limit that may itself be symbolic, as a loop's extent is for its counter. `nominal` is the size
    that code is tuned for: an input's bound, or else a fixed number, so that speed never depends on the first call.
    """

    def __init__(
        self, name: str, low: float = 0, high: float = LARGEST_SIZE, hint: int | None = None, below: Dim | None = None
    ) -> None:
        super().__init__(name, (low, high if below is None else max(low, min(high, interval(below)[1] - 1))))
        self.name = name
        self.hint = hint
        self.below = below
        self.nominal = int(high) if hint is not None and high < LARGEST_SIZE else 64
        self.is_batch = False

    def as_input_axis(self, axis: int) -> Symbol:
        """Tune for the sizes that are usual on that axis of an input, unless there is a bound."""
        if self.interval[1] == LARGEST_SIZE:
            self.nominal, self.is_batch = (1024, True) if axis == 0 else (256, False)
        return self

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        return frozenset((self,))


class Application(Atom):
    """One of `FUNCTIONS` applied to two dimensions."""

    def __init__(self, function: str, left: Dim, right: Dim, interval: Interval) -> None:
        named = function.isalpha()
        text = f"{function}({left}, {right})" if named else f"({_operand(left)} {function} {_operand(right)})"
        super().__init__(text, interval)
        self.function, self.left, self.right = function, left, right

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left) | symbols_of(self.right)


_text: Callable[[Expr], str] = operator.attrgetter("text")
_NO_SYMBOLS: frozenset[Symbol] = frozenset()


def _is_dim(value: object) -> bool:
    return isinstance(value, (int, Expr)) or (hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0)


def _operand(dim: Dim) -> str:
    return str(dim) if isinstance(dim, (int, Atom)) else f"({dim})"


def _multiply_intervals(a: Interval, b: Interval) -> Interval:
    if a[0] == a[1] != 0:
        return (a[0] * b[0], a[0] * b[1]) if a[0] > 0 else (a[0] * b[1], a[0] * b[0])
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return -len(term[0]), [*map(_text, term[0])]


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    """Each product of atoms with its coefficient, highest degree first; the constant term's product is empty."""
    if isinstance(dim, Expr):
        return dim.terms
    return {(): operator.index(dim)} if dim else {}


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = [term for term in terms.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=_term_order)
    return _from_ordered(dict(kept))


def _from_ordered(terms: Mapping[Monomial, int]) -> Dim:
    """As `from_terms`, for terms that are in order and not zero."""
    if len(terms) > 1:
        return Expr(terms)
    for monomial, coefficient in terms.items():
        if not monomial:
            return coefficient
        return monomial[0] if coefficient == 1 and len(monomial) == 1 else Expr(terms)
    return 0


def _add_multiple(a: Expr, b: Dim, factor: int) -> Dim:
    terms, is_ordered = {**a.terms}, True
    for monomial, coefficient in terms_of(b).items():
        known = terms.get(monomial, 0)
        if total := known + coefficient * factor:
            terms[monomial] = total
            if monomial and not known:  # A new constant term is last anyway.
                is_ordered = False
        else:
            del terms[monomial]
    return _from_ordered(terms if is_ordered else dict(sorted(terms.items(), key=_term_order)))


def symbols_of(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expr) else _NO_SYMBOLS


def interval(dim: Dim) -> Interval:
    """Inclusive limits that contain every value of `dim`."""
    return dim.interval if isinstance(dim, Expr) else (dim, dim)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def never_negative(dim: Dim, effort: int = 3) -> bool:
    """Whether `dim >= 0` can be proved. False means only that no proof was found."""
    if isinstance(dim, int):
        return dim >= 0
    if dim.interval[0] >= 0:
        return True
    if dim.interval[1] < 0 or not effort:
        return False
    # Intervals forget how atoms relate, so replace one atom by a symbolic limit and try again.
    for monomial, coefficient in dim.terms.items():
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            limits = _limits(atom, upper=coefficient < 0)
            if limits and all(other.interval[0] >= 0 for other in others):
                scale = from_terms({others: coefficient})
                return any(never_negative(dim + scale * (limit - atom), effort - 1) for limit in limits)
    return False


def _limits(atom: Atom, upper: bool) -> list[Dim]:
    if isinstance(atom, Symbol):
        return [atom.below - 1] if upper and isinstance(atom.below, Expr) else []
    assert isinstance(atom, Application)
    return [atom.left, atom.right] if atom.function == ("min" if upper else "max") else []


def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b`, which is 0 where `b` is 0: an empty tensor's index arithmetic must not trap."""
    if not isinstance(b, Expr):
        b = operator.index(b)
        if b == 0:
            return 0
        if not isinstance(a, Expr):
            return operator.index(a) // b
        return _divide_by_constant(a, b) if b > 0 else _divide_by_constant(-a, -b)
    quotient, rest = _long_division(a if isinstance(a, Expr) else operator.index(a), b)
    if rest == 0 or (never_negative(rest) and never_negative(b - 1 - rest)):
        return quotient
    low, high = interval(rest)
    largest = max(-low, high)
    return quotient + Application("//", rest, b, (0 if low >= 0 and b.interval[0] >= 0 else -largest, largest))


def _long_division(a: Dim, b: Expr) -> tuple[Dim, Dim]:
    """A quotient and a remainder that has fewer terms than `a`, or else 0 and `a`."""
    leading, scale = next(iter(b.terms.items()))
    quotient: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(a).items():
        factors = list(monomial)
        if coefficient % scale == 0 and all(monomial.count(atom) >= leading.count(atom) for atom in leading):
            for atom in leading:
                factors.remove(atom)
            quotient[tuple(factors)] = coefficient // scale
    rest = a - from_terms(quotient) * b
    return (from_terms(quotient), rest) if len(terms_of(rest)) < len(terms_of(a)) else (0, a)


def _split_multiples(a: Dim, b: int) -> tuple[Dim, Dim]:
    """`(q, r)` with `a == q * b + r`, where `q` takes every term that `b` divides."""
    whole = {m: c // b for m, c in terms_of(a).items() if c % b == 0 or not m}
    rest = {m: c if m else c % b for m, c in terms_of(a).items() if c % b}
    return from_terms(whole), from_terms(rest)


def _divide_by_constant(a: Dim, b: int) -> Dim:
    quotient, rest = _split_multiples(a, b)
    low, high = (limit // b if math.isfinite(limit) else limit for limit in interval(rest))
    if low == high:
        return quotient + int(low)
    for factor in sorted({math.gcd(c, b) for c in terms_of(rest).values()} - {1}, reverse=True):
        coarse, fine = _split_multiples(rest, factor)
        if interval(fine)[0] >= 0 and interval(fine)[1] < factor:
            return quotient + floor_divide(coarse, b // factor)
    offset = terms_of(rest).get((), 0)
    inner = rest - offset
    if isinstance(inner, Application) and inner.function == "//" and isinstance(inner.right, int):
        return quotient + floor_divide(inner.left + offset * inner.right, inner.right * b)
    return quotient + Application("//", rest, b, (low, high))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return floor_divide(a + b - 1, b)


def minimum(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return a
    if never_negative(a - b):
        return b
    (a_low, a_high), (b_low, b_high) = interval(a), interval(b)
    return Application("min", *_ordered(a, b), (min(a_low, b_low), min(a_high, b_high)))


def maximum(a: Dim, b: Dim) -> Dim:
    if never_negative(a - b):
        return a
    if never_negative(b - a):
        return b
    (a_low, a_high), (b_low, b_high) = interval(a), interval(b)
    return Application("max", *_ordered(a, b), (max(a_low, b_low), max(a_high, b_high)))


def _ordered(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    return (a, b) if (isinstance(a, int), str(a)) <= (isinstance(b, int), str(b)) else (b, a)


def less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, else 0. Conditions combine by arithmetic: `*` is and, `1 - c` is not."""
    if never_negative((gap := b - a) - 1):
        return 1
    return 0 if never_negative(-gap) else Application("<", a, b, (0, 1))


def at_most(a: Dim, b: Dim) -> Dim:
    return less(a, b + 1)


def equal(a: Dim, b: Dim) -> Dim:
    """1 where `a == b`, else 0."""
    if a == b:
        return 1
    if isinstance(a, int) and isinstance(b, int):
        return 0
    if never_negative(a - b - 1) or never_negative(b - a - 1):
        return 0
    return Application("==", *_ordered(a, b), (0, 1))


def choose(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    return if_false + condition * (if_true - if_false)


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": floor_divide,
    "min": minimum,
    "max": maximum,
    "<": less,
    "==": equal,
}


def substitute(dim: Dim, values: Mapping[Any, Dim]) -> Dim:
    """`dim` with atoms (symbols, as a rule) replaced, and simplified again."""
    if not isinstance(dim, Expr):
        return dim
    if isinstance(dim, Atom):
        if dim in values or not isinstance(dim, Application):
            return values.get(dim, dim)
        left, right = substitute(dim.left, values), substitute(dim.right, values)
        return dim if (left, right) == (dim.left, dim.right) else FUNCTIONS[dim.function](left, right)
    total: Dim = 0
    unchanged = {}
    for monomial, coefficient in dim.terms.items():
        factors = [substitute(atom, values) for atom in monomial]
        if all(map(operator.is_, factors, monomial)):
            unchanged[monomial] = coefficient
        else:
            total = total + coefficient * product(factors)
    return dim if len(unchanged) == len(dim.terms) else total + _from_ordered(unchanged)


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    result = substitute(dim, values)
    if isinstance(result, Expr):
        raise KeyError(f"no value for a symbol of '{result}'")
    return result


def hint(dim: Dim) -> int | None:
    """The value of `dim` in the call being compiled, or None where it depends on computed data."""
    values = {symbol: symbol.hint for symbol in symbols_of(dim) if symbol.hint is not None}
    return evaluate(dim, values) if len(values) == len(symbols_of(dim)) else None


def traced_value(dim: Dim) -> int:
    """`hint`, with a stand-in for each symbol that has none. It serves reports and PyTorch's strides, never tuning."""
    return evaluate(dim, {symbol: symbol.nominal if symbol.hint is None else symbol.hint for symbol in symbols_of(dim)})


def nominal(dim: Dim, values: Mapping[Symbol, int] | None = None) -> int:
    """`dim` with `values` for some symbols, and the others at their nominal sizes, which no call affects."""
    if isinstance(dim, int):
        return dim
    return max(evaluate(dim, {symbol: symbol.nominal for symbol in dim.symbols} | dict(values or {})), 1)


def for_one_sample(dim: Dim) -> int:
    """`nominal` at a batch of 1, where threads have the least work to share."""
    return dim if isinstance(dim, int) else nominal(dim, {symbol: 1 for symbol in dim.symbols if symbol.is_batch})


def likely(dim: Dim) -> int:
    """A size to tune a loop for. A symbolic one is never taken to be small, since a short loop costs little anyway."""
    return dim if isinstance(dim, int) else max(nominal(dim), 32)


def coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows when `symbol` grows by 1, or None where that depends on `symbol`."""
    slope: dict[Monomial, int] = {}
    for monomial, scale in terms_of(dim).items():
        involved = [atom for atom in monomial if symbol in atom.symbols]
        if involved == [symbol]:
            slope[tuple(atom for atom in monomial if atom != symbol)] = scale
        elif involved:
            return None
    return from_terms(slope)


def map_dims(value: Any, change: Callable[[Expr], Dim]) -> Any:
    """An attribute's value with `change` applied to each expression in it, through tuples and lists."""
    if isinstance(value, Expr):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(map_dims(item, change) for item in value)
    return value
