"""The vector builder: structured control flow and arithmetic, written out as LLVM IR text.

A pure instruction is emitted once, outside every loop that it does not depend on. Generators can therefore restate an
address or a constant wherever they need it, and LLVM's middle end, most of its compile time, has nothing left to do.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fuseline.codegen.registers import POINTER, Operand, Register, literal_text, picks_text, type_suffix, type_text
from fuseline.ir.types import BOOL, FLOATS, INT64, DType
from fuseline.target import Target


class Module:
    """Functions and declarations that are compiled together."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.functions: dict[str, str] = {}

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*declared, *self.functions.values()])

    def recall(self, description: str) -> Any:
        """The note that was kept with a function of this description, which can then be called. Otherwise None."""

    def keep(self, description: str, name: str, note: Any) -> None:
        """Say that a function and all that it calls are finished. `description` must determine their code."""


@dataclass
class _Scope:
    is_loop: bool
    frequency: float
    lines: list[str] = field(default_factory=list)
    exit: str = ""


class Variable:
    """A register that can be assigned again, across branches and iterations."""

    def __init__(self, code: Code, initial: Register) -> None:
        self._code, self._dtype, self._lanes = code, initial.dtype, initial.lanes
        self._slot = str(code.stack_slot(initial.type))
        self.set(initial)

    def get(self) -> Register:
        return self._code.effect(f"load {type_text(self._dtype, self._lanes)}, {self._slot}", self._dtype, self._lanes)

    def set(self, value: Operand) -> None:
        self._code.statement(f"store {self._code.spread(value, self._dtype, self._lanes)}, {self._slot}")


class Code:
    """One function under construction.

    `hides_counters` keeps its loops from LLVM's strength reduction, which would take half of the compile time.
    """

    def __init__(
        self, module: Module, parameters: Sequence[DType], result: DType | None = None, hides_counters: bool = False
    ) -> None:
        self.module, self.target, self.result = module, module.target, result
        self.parameters = [Register(self, f"%p{place}", dtype) for place, dtype in enumerate(parameters)]
        self.cost = 0.0  # Instructions that one call is likely to execute.
        self._numbers = itertools.count()
        self._slots: list[str] = []
        self._hides_counters = hides_counters
        self._scopes = [_Scope(is_loop=False, frequency=1)]
        self._known: dict[Hashable, tuple[Register, _Scope]] = {}

    def define(self, name: str | None = None, optimize: bool = True) -> str:
        """Add the finished function to the module. Without a name it is called after its content."""
        result = "void" if self.result is None else type_text(self.result)
        attributes = "nounwind noinline" + ("" if optimize else " optnone")
        head = f"({_listed(self.parameters)}) {attributes} {{"
        last = "ret void" if self.result is None else "unreachable"
        text = "\n".join([head, *self._slots, *self._scopes[0].lines, last, "}"])
        name = name or f"kernel.{hashlib.sha256((result + text).encode()).hexdigest()[:24]}"
        self.forget()
        self.module.functions[name] = f"define {result} @{name}{text}"
        return name

    def forget(self) -> None:
        """Let go of the registers. Each points back here, so they would otherwise wait for the garbage collector."""
        self._known.clear()

    # Placing instructions

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def statement(self, text: str, weight: float = 1) -> None:
        scope = self._scopes[-1]
        scope.lines.append(text)
        self.cost += weight * scope.frequency

    def count(self, instructions: float) -> None:
        self.cost += instructions * self._scopes[-1].frequency

    @contextmanager
    def counted_as(self, share: float) -> Iterator[None]:
        """Around instructions of which only this share should add to `cost`."""
        before = self.cost
        yield
        self.cost = before + share * (self.cost - before)

    def effect(self, text: str, dtype: DType, lanes: int = 1, weight: float = 1) -> Register:
        """An instruction that stays where it is written."""
        name = f"%v{next(self._numbers)}"
        self.statement(f"{name} = {text}", weight)
        return Register(self, name, dtype, lanes, self.depth)

    def pure(self, text: str, dtype: DType, lanes: int, *operands: Register, weight: float = 1) -> Register:
        """An instruction that depends only on `operands`. It leaves loops, but never a branch."""
        if (known := self.recall(text)) is not None:  # LLVM's types have no sign, so the dtypes may differ.
            return known if known.dtype == dtype else Register(self, known.text, dtype, lanes, known.depth)
        scopes, needed = self._scopes, 0
        for operand in operands:
            if operand.depth > needed:
                needed = operand.depth
        depth = len(scopes) - 1
        while depth > needed and scopes[depth].is_loop:
            depth -= 1
        scope, name = scopes[depth], f"%v{next(self._numbers)}"
        scope.lines.append(f"{name} = {text}")
        self.cost += weight * scope.frequency
        self._known[text] = (result := Register(self, name, dtype, lanes, depth)), scope
        return result

    def recall(self, key: Hashable) -> Register | None:
        if (known := self._known.get(key)) is None:
            return None
        value, scope = known
        return value if value.depth < len(self._scopes) and self._scopes[value.depth] is scope else None

    def remember(self, key: Hashable, value: Register) -> Register:
        """Let `recall` find `value` for as long as it is in scope."""
        self._known[key] = value, self._scopes[value.depth]
        return value

    @contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """Write, for a while, just before the open construct that is `depth` scopes in."""
        scopes, self._scopes = self._scopes, self._scopes[: depth + 1]
        yield
        self._scopes = scopes

    def stack_slot(self, type: str, alignment: int = 0) -> Register:
        name = f"%s{next(self._numbers)}"
        self._slots.append(f"{name} = alloca {type}" + (f", align {alignment}" if alignment else ""))
        return Register(self, name, POINTER)

    def stack_array(self, size: int) -> Register:
        """Room for `size` bytes. Keep a frame under a page: Windows probes larger ones through a library call."""
        return self.stack_slot(f"[{size} x i8]", alignment=self.target.vector_bytes)

    def variable(self, initial: Operand, dtype: DType = INT64, lanes: int = 1) -> Variable:
        return Variable(self, initial if isinstance(initial, Register) else self.constant(initial, dtype, lanes))

    # Control flow

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextmanager
    def when(self, condition: Register, likelihood: float = 1) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self._scopes.append(_Scope(False, self._scopes[-1].frequency * likelihood))
        yield
        body = self._scopes.pop().lines
        opening = [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        self._scopes[-1].lines += [*opening, *body, f"br label %{after}", f"{after}:"]

    def cost_of(self, write: Callable[[], object]) -> float:
        """What the code that `write` emits would add to `cost`. The code is thrown away."""
        before = self.cost
        self._scopes.append(_Scope(False, self._scopes[-1].frequency))
        write()
        self._scopes.pop()
        added, self.cost = self.cost - before, before
        return added

    @contextmanager
    def forever(self, trips: float = 8) -> Iterator[None]:
        """A loop that ends through `leave_if`. `trips` is a guess, for `cost`."""
        top, after = self._label(), self._label()
        self._scopes.append(_Scope(True, self._scopes[-1].frequency * trips, exit=after))
        yield
        body = self._scopes.pop().lines
        self._scopes[-1].lines += [f"br label %{top}", f"{top}:", *body, f"br label %{top}", f"{after}:"]

    def leave_if(self, condition: Register) -> None:
        """Break out of the innermost loop."""
        exit, onward = next(scope.exit for scope in reversed(self._scopes) if scope.is_loop), self._label()
        self.statement(f"br {condition}, label %{exit}, label %{onward}\n{onward}:")

    @contextmanager
    def loop(self, begin: Operand, end: Operand, step: Operand = 1, trips: float = 8) -> Iterator[Register]:
        """Count from `begin` up to, but not including, `end`."""
        begin, end, step = (self.spread(x, INT64, 1) for x in (begin, end, step))
        counter, top, after = self.variable(begin), self._label(), self._label()
        entered = begin < end
        self._scopes.append(_Scope(True, self._scopes[-1].frequency * trips, exit=after))
        position = counter.get()
        if self._hides_counters:  # `expect` gives its first operand, and is no instruction.
            position = self.pure_call("llvm.expect.i64", position, position, self.constant(0, INT64), weight=0)
        yield position
        following = self.effect(f"add nsw {position}, {step.text}", INT64)
        counter.set(following)
        self.statement(f"br {following < end}, label %{top}, label %{after}")
        body = self._scopes.pop().lines
        self._scopes[-1].lines += [f"br {entered}, label %{top}, label %{after}", f"{top}:", *body, f"{after}:"]

    @contextmanager
    def each_lane(self, mask: Register) -> Iterator[Register]:
        """Count through the lanes in which `mask` is true, lowest first."""
        packed = self.effect(f"bitcast {mask} to i{mask.lanes}", INT64)
        is_word = mask.lanes == 64
        left = self.variable(packed if is_word else self.effect(f"zext i{mask.lanes} {packed.text} to i64", INT64))
        with self.forever(trips=1):
            bits = left.get()
            self.leave_if(bits.eq(0))
            left.set(bits & (bits - 1))
            yield self.pure_call("llvm.cttz.i64", bits, bits, self.constant(1, BOOL))

    def finish(self, value: Operand | None = None) -> None:
        """Return from the function."""
        returned = "void" if value is None or self.result is None else self.spread(value, self.result, 1)
        self.statement(f"ret {returned}\n{self._label()}:")

    def call(self, function: str | Register, result: DType | None, *arguments: Register | int) -> Register:
        """Call a function of this module, of CPython, or at an address. A Python integer goes as int64."""
        values = [x if isinstance(x, Register) else self.constant(x, INT64) for x in arguments]
        returned = "void" if result is None else type_text(result)
        if isinstance(function, str):
            self.declare(function, returned, values)
        text = f"call {returned} {f'@{function}' if isinstance(function, str) else function.text}({_listed(values)})"
        if result is not None:
            return self.effect(text, result)
        self.statement(text)
        return self.constant(0, INT64)

    def assembly(
        self,
        lines: Iterable[str],
        in_registers: Mapping[str, Register],
        in_memory: Mapping[str, Register],
        changed: Iterable[str],
    ) -> None:
        """Instructions in AT&T's syntax. They may write the `changed` registers, and those of `in_registers`.

        Each value of `in_memory` is put on the stack, and `[name]` stands for its place there.
        """
        text = "\\0A".join(lines).replace("$", "$$")
        for place, name in enumerate(in_memory, 2 * len(in_registers)):
            text = text.replace(f"[{name}]", f"${{{place}}}")
        places = [f"=&{{{name[1:]}}}" for name in in_registers] + [*map(str, range(len(in_registers)))]
        places += ["m"] * len(in_memory) + [f"~{{{name.removeprefix('%')}}}" for name in (*changed, "memory", "flags")]
        results = ", ".join(x.type for x in in_registers.values())
        operands = _listed([*in_registers.values(), *in_memory.values()])
        call = f'call {{{results}}} asm sideeffect "{text}", "{",".join(places)}"({operands})'
        self.statement(f"%v{next(self._numbers)} = {call}")

    def address_of(self, name: str) -> Register:
        return Register(self, f"@{name}", POINTER)

    def declare(self, name: str, returned: str, arguments: Sequence[Register]) -> None:
        if name not in self.module.declarations:
            self.module.declarations[name] = f"declare {returned} @{name}({', '.join(x.type for x in arguments)})"

    # Values

    def constant(self, value: float, dtype: DType, lanes: int = 1) -> Register:
        text = literal_text(value, dtype)
        return Register(self, text if lanes == 1 else f"splat ({type_text(dtype)} {text})", dtype, lanes, 0, value)

    def vector(self, values: Sequence[float], dtype: DType) -> Register:
        if len(values) == 1:
            return self.constant(values[0], dtype)
        elements = ", ".join(f"{type_text(dtype)} {literal_text(value, dtype)}" for value in values)
        return Register(self, f"<{elements}>", dtype, len(values))

    def spread(self, x: Operand, dtype: DType, lanes: int) -> Register:
        """`x` in every one of `lanes`. A Python number takes `dtype`."""
        if not isinstance(x, Register):
            return self.constant(x, dtype, lanes)
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, f"{x} cannot have {lanes} lanes"
        if x.literal is not None:
            return self.constant(x.literal, x.dtype, lanes)
        first = self.insert(Register(self, "poison", x.dtype, lanes), x, 0)
        return self.shuffle(first, first, [0] * lanes)

    def alike(self, *operands: Operand) -> list[Register]:
        """The operands with one number of lanes."""
        registers = [x for x in operands if isinstance(x, Register)]
        lanes = max([x.lanes for x in registers])
        return [self.spread(x, registers[0].dtype, lanes) for x in operands]

    def _pair(self, left: Operand, right: Operand) -> Sequence[Register]:
        """`alike`, with a short cut for nearly every instruction."""
        if isinstance(left, Register) and (not isinstance(right, Register) or right.lanes <= left.lanes):
            return left, self.spread(right, left.dtype, left.lanes)
        return self.alike(left, right)

    def binary(self, name: str, left: Operand, right: Operand) -> Register:
        a, b = self._pair(left, right)
        if a.dtype in FLOATS:
            name = f"f{name}"
        elif (b.literal == 0 and name in ("add", "sub")) or (b.literal == 1 and name == "mul"):
            return a
        elif name in ("div", "rem"):
            return self.divide(a, b, name)
        elif name == "shr":
            name = "ashr" if a.dtype.kind == "i" else "lshr"
        return self.pure(f"{name} {a.type} {a.text}, {b.text}", a.dtype, a.lanes, a, b)

    def divide(self, left: Operand, right: Operand, part: str = "div") -> Register:
        """An integer quotient or, for "rem", remainder. It may leave loops, so the divisor must never be zero."""
        a, b = self.alike(left, right)
        weight = 4 if b.literal else 10 * a.lanes
        return self.pure(
            f"{'s' if a.dtype.kind == 'i' else 'u'}{part} {a}, {b.text}", a.dtype, a.lanes, a, b, weight=weight
        )

    def compare(self, name: str, left: Operand, right: Operand) -> Register:
        a, b = self._pair(left, right)
        if a.dtype in FLOATS:
            test = "fcmp une" if name == "ne" else f"fcmp o{name}"
        else:
            test = "icmp " + ("" if name in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u") + name
        return self.pure(f"{test} {a}, {b.text}", BOOL, a.lanes, a, b)

    def select(self, condition: Register, if_true: Operand, if_false: Operand, dtype: DType = INT64) -> Register:
        """`dtype` is for two Python numbers."""
        dtype = next((x.dtype for x in (if_true, if_false) if isinstance(x, Register)), dtype)
        lanes = max(x.lanes for x in (condition, if_true, if_false) if isinstance(x, Register))
        a, b = self.spread(if_true, dtype, lanes), self.spread(if_false, dtype, lanes)
        return self.pure(f"select {condition}, {a}, {b}", dtype, lanes, condition, a, b)

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """`llvm.name`, whose operands and result share one type: "sqrt", "fabs", "floor", "copysign", "smin"..."""
        values = self.alike(*operands)
        return self.pure_call(f"llvm.{name}.{type_suffix(values[0].dtype, values[0].lanes)}", values[0], *values)

    def pure_call(self, name: str, like: Register, *arguments: Register, weight: float = 1) -> Register:
        """Call an intrinsic that has no effect. Its result has the type of `like`."""
        self.declare(name, like.type, arguments)
        text = f"call {like.type} @{name}({_listed(arguments)})"
        return self.pure(text, like.dtype, like.lanes, *arguments, weight=weight)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Register:
        """`a * b + c`, rounded once where the CPU can do that and twice where it cannot."""
        left, right, addend = values = self.alike(a, b, c)
        if left.dtype not in FLOATS:
            return left * right + addend
        return self.pure_call(f"llvm.fmuladd.{type_suffix(left.dtype, left.lanes)}", left, *values)

    def bitcast(self, x: Register, dtype: DType) -> Register:
        """The same bits as another dtype. The lanes change in number if the sizes differ."""
        lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
        if type_text(dtype, lanes) == x.type:
            unchanged = x.literal if x.literal is not None and 0 <= x.literal < 128 else None
            return Register(self, x.text, dtype, lanes, x.depth, unchanged)
        return self.pure(f"bitcast {x} to {type_text(dtype, lanes)}", dtype, lanes, x, weight=0)

    def convert(self, x: Register, dtype: DType) -> Register:
        """As a C cast. A float that is out of an integer's range gives some value, the same at each use."""
        source = x.dtype
        if source is dtype or source == dtype:
            return x
        if dtype == BOOL:
            return x.ne(0)
        if source in FLOATS and dtype not in FLOATS:
            raw = self._cast("fptosi" if dtype.kind == "i" else "fptoui", x, dtype)
            return self.pure(f"freeze {raw}", dtype, x.lanes, raw, weight=0)
        if dtype in FLOATS:
            widening = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
            return self._cast(widening if source in FLOATS else "sitofp" if source.kind == "i" else "uitofp", x, dtype)
        if source != BOOL and dtype.itemsize <= source.itemsize:
            return self.bitcast(x, dtype) if dtype.itemsize == source.itemsize else self._cast("trunc", x, dtype)
        return self._cast("sext" if source.kind == "i" else "zext", x, dtype)

    def _cast(self, instruction: str, x: Register, dtype: DType) -> Register:
        return self.pure(f"{instruction} {x} to {type_text(dtype, x.lanes)}", dtype, x.lanes, x)

    # Lanes

    def shuffle(self, a: Register, b: Register, picks: Sequence[int]) -> Register:
        """Lanes picked from `a` followed by `b`."""
        if len(picks) == 1:
            return self.extract(a if picks[0] < a.lanes else b, picks[0] % a.lanes)
        return self.pure(f"shufflevector {a}, {b}, {picks_text(tuple(picks))}", a.dtype, len(picks), a, b)

    def extract(self, x: Register, lane: int) -> Register:
        return x if x.lanes == 1 else self.pure(f"extractelement {x}, i32 {lane}", x.dtype, 1, x)

    def insert(self, vector: Register, x: Register, lane: int) -> Register:
        return self.pure(f"insertelement {vector}, {x}, i32 {lane}", vector.dtype, vector.lanes, vector, x)

    def assemble(self, scalars: Sequence[Register]) -> Register:
        vector = Register(self, "poison", scalars[0].dtype, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = self.insert(vector, scalar, lane)
        return vector

    def any(self, mask: Register) -> Register:
        if mask.lanes == 1:
            return mask
        return self.pure_call(f"llvm.vector.reduce.or.{type_suffix(BOOL, mask.lanes)}", self.constant(0, BOOL), mask)


def _listed(values: Sequence[Register]) -> str:
    return ", ".join([f"{x.type} {x.text}" for x in values])
