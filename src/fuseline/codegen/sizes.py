"""Dimension expressions as generated code."""

from __future__ import annotations

from collections.abc import Callable

from fuseline.codegen import memory
from fuseline.codegen.builder import Code
from fuseline.codegen.registers import Register
from fuseline.ir import dims
from fuseline.ir.dims import Application, Atom, Dim, Expr, Shape, Symbol
from fuseline.ir.types import FLOAT64, INT32, INT64, UINT32, UINT64, DType

TOO_MANY_BYTES = 2**60


def _fits_int32(dim: Dim) -> bool:
    low, high = dims.interval(dim)
    return max(-low, high) < 2**30


class SizeRegisters:
    """The registers that hold a function's symbols.

    `fetch` has the function's caller supply a symbol that nothing has bound, or a quotient or the like of such symbols.
    The caller computes that once for all the functions that need it, and they compile sooner.
    """

    def __init__(self, code: Code, fetch: Callable[[Expr], Register] | None = None) -> None:
        self.code = code
        self._fetch = fetch
        self._bound: dict[str, Register] = {}  # By name, which is quicker to hash.
        self._vectors: set[Symbol] = set()
        self._own: set[Symbol] = set()  # Bound here, and not fetched.
        self._bindings = object()  # Tells these from earlier ones, and from others in the same function.

    def bind(self, symbol: Symbol, value: Register) -> Symbol:
        if symbol.text in self._bound:
            self._bindings = object()
        self._bound[symbol.text] = value
        self._own.add(symbol)
        (self._vectors.add if value.lanes > 1 else self._vectors.discard)(symbol)
        return symbol

    def is_bound(self, symbol: Symbol) -> bool:
        return symbol.text in self._bound

    def is_given(self, dim: Expr) -> bool:
        """Whether the caller can compute it."""
        return self._fetch is not None and self._own.isdisjoint(dim.symbols)

    def _register(self, symbol: Symbol) -> Register:
        if symbol.text not in self._bound and self._fetch is not None:
            self._bound[symbol.text] = self._fetch(symbol)
        return self._bound[symbol.text]

    def depth(self, *expressions: Dim) -> int:
        """The innermost scope that binds a symbol of these expressions."""
        depth = 0
        for dim in expressions:
            for symbol in dims.symbols_of(dim):
                if (register := self._bound.get(symbol.text)) is not None and register.depth > depth:
                    depth = register.depth
        return depth

    def is_vector(self, dim: Dim) -> bool:
        return not self._vectors.isdisjoint(dims.symbols_of(dim))

    def __call__(self, dim: Dim) -> Register:
        return self.code.constant(dim, INT64) if type(dim) is int else self.code.convert(self.compact(dim), INT64)

    def compact(self, dim: Dim) -> Register:
        """As calling does, but a vector is int32 where that holds it: 64-bit lanes multiply and divide slowly."""
        return self._polynomial(dim, INT32 if self.is_vector(dim) and _fits_int32(dim) else INT64)

    def condition(self, dim: Dim) -> Register:
        if isinstance(dim, Application) and dim.function in ("<", "=="):
            left, right = self._operands(dim)
            return left < right if dim.function == "<" else left.eq(right)
        return self.compact(dim).ne(0)

    def address(self, pointer: Register, offset: Dim, dtype: DType) -> Register:
        """`pointer + offset`, added outermost loop first and constant last, so that each part is computed seldom."""
        parts: dict[float, dict[dims.Monomial, int]] = {}
        for monomial, scale in dims.terms_of(offset).items():
            parts.setdefault(self.depth(*monomial) if monomial else float("inf"), {})[monomial] = scale
        for _, terms in sorted(parts.items()):
            pointer = memory.offset(pointer, self(dims.from_terms(terms)), dtype)
        return pointer

    def byte_count(self, shape: Shape, dtype: DType) -> Register:
        """The size of a buffer, or `TOO_MANY_BYTES` where that would overflow."""
        code, count = self.code, dims.product(shape) * dtype.itemsize
        if isinstance(count, int):
            return code.constant(min(max(count, 0), TOO_MANY_BYTES), INT64)
        rough = code.constant(dtype.itemsize, FLOAT64)
        for size in shape:
            factor = code.constant(0, FLOAT64)
            for monomial, scale in dims.terms_of(size).items():
                term = code.constant(scale, FLOAT64)
                for atom in monomial:
                    term = term * code.convert(self(atom), FLOAT64)
                factor = factor + term
            rough = rough * factor
        return code.select(rough < float(TOO_MANY_BYTES), code.intrinsic("smax", self(count), 0), TOO_MANY_BYTES)

    def _polynomial(self, dim: Dim, dtype: DType) -> Register:
        code = self.code
        if not isinstance(dim, Expr):
            return code.constant(dim, dtype)
        if isinstance(dim, Atom):
            return code.convert(self._atom(dim), dtype)
        if (total := code.recall(key := (dim.text, dtype, self._bindings))) is not None:
            return total
        for monomial, scale in sorted(dim.terms.items(), key=lambda term: self._order(*term[0])):
            term = None
            for atom in sorted(monomial, key=self._order) if len(monomial) > 1 else monomial:
                factor = code.convert(self._atom(atom), dtype)
                term = factor * scale if term is None else term * factor
            term = code.constant(scale, dtype) if term is None else term
            total = term if total is None else term + total
        assert total is not None
        return code.remember(key, total)

    def _order(self, *atoms: Atom) -> tuple[bool, int]:
        return any(map(self.is_vector, atoms)), self.depth(*atoms)

    def _operands(self, call: Application) -> list[Register]:
        narrow = self.is_vector(call) and _fits_int32(call.left) and _fits_int32(call.right)
        return [self._polynomial(operand, INT32 if narrow else INT64) for operand in (call.left, call.right)]

    def _atom(self, atom: Atom) -> Register:
        if isinstance(atom, Symbol):
            return self._register(atom)
        assert isinstance(atom, Application)
        code, key = self.code, (atom.text, self._bindings)
        if (known := code.recall(key)) is not None:
            return known
        if self._fetch is not None and self.is_given(atom):
            result = self._fetch(atom)
        elif atom.function in ("<", "=="):
            result = code.convert(self.condition(atom), INT32 if self.is_vector(atom) else INT64)
        elif atom.function == "//":
            result = self._floor_divide(atom)
        else:
            result = code.intrinsic(f"s{atom.function}", *self._operands(atom))
        return code.remember(key, result)

    def _floor_divide(self, call: Application) -> Register:
        code, (a, b) = self.code, self._operands(call)
        if isinstance(call.right, int) and call.right.bit_count() == 1:
            return a >> (call.right.bit_length() - 1)
        is_nonzero = not isinstance(call.right, Expr) or (call.right.interval[0] > 0 and self.is_given(call.right))
        divisor = b if is_nonzero else code.select(b.eq(0), 1, b)
        if dims.interval(call.left)[0] >= 0 and dims.interval(call.right)[0] >= 0:
            unsigned = UINT32 if a.dtype == INT32 else UINT64
            quotient = code.bitcast(code.bitcast(a, unsigned) / code.bitcast(divisor, unsigned), a.dtype)
        else:
            safe = divisor if b.literal else code.select(b.eq(-1), 1, divisor)  # The least integer over -1 traps.
            truncated = a / safe
            rest = a - truncated * safe
            quotient = truncated - code.convert(rest.ne(0) & ((rest ^ safe) < 0), a.dtype)
            quotient = quotient if b.literal else code.select(b.eq(-1), -a, quotient)
        return quotient if is_nonzero else code.select(b.eq(0), 0, quotient)
