"""Short Fourier transforms in registers, and the passes that make a long one of them. Each lane is a signal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuseline.codegen.registers import Operand, Register
from fuseline.ops.composites.fft import RADICES


class Complex(NamedTuple):
    real: Register
    imaginary: Register

    def plus(self, other: Complex, sign: int = 1) -> Complex:
        if sign > 0:
            return Complex(self.real + other.real, self.imaginary + other.imaginary)
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def plus_i(self, other: Complex, sign: int = 1) -> Complex:
        """`self + sign * i * other`."""
        if sign > 0:
            return Complex(self.real - other.imaginary, self.imaginary + other.real)
        return Complex(self.real + other.imaginary, self.imaginary - other.real)

    def times(self, real: Operand, imaginary: Operand) -> Complex:
        fma, (a, b) = self.real.code.fma, self
        return Complex(fma(a, real, -(b * imaginary)), fma(a, imaginary, b * real))

    def scaled(self, factor: float, onto: Complex | None = None) -> Complex:
        if onto is None:
            return Complex(self.real * factor, self.imaginary * factor)
        fma = self.real.code.fma
        return Complex(fma(self.real, factor, onto.real), fma(self.imaginary, factor, onto.imaginary))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)


def radices_of(length: int, registers: int) -> list[int]:
    """The fewest passes whose butterflies about fit in the registers, with the powers of two shared out evenly."""
    twos = (length & -length).bit_length() - 1
    passes = math.ceil(twos / (4 if registers >= 32 else 3))
    radices = [1 << ((twos + place) // passes) for place in range(passes)]
    for prime in RADICES[1:]:
        while length % prime == 0:
            radices.append(prime)
            length //= prime
    return sorted(radices)  # The last pass has no twiddles, which saves most where it is widest.


def butterfly(x: Sequence[Complex], sign: int) -> list[Complex]:
    """The transform of a power of two, or an odd number, of values. `sign` is that of the exponent."""
    count = len(x)
    if count % 2:
        return _odd_butterfly(x, sign)
    even, odd = butterfly(x[::2], sign), butterfly(x[1::2], sign)
    halves: tuple[list[Complex], list[Complex]] = [], []
    for place, (a, b) in enumerate(zip(even, odd, strict=True)):
        angle = 2 * math.pi * place / count
        for half, side in zip(halves, (1, -1), strict=True):
            if place == 0:
                half.append(a.plus(b, side))
            elif 4 * place == count:
                half.append(a.plus_i(b, side * sign))
            else:  # With the cosine factored out, the rotation and both sums are six multiply-adds.
                tangent, fma = sign * math.tan(angle), b.real.code.fma
                turned = Complex(fma(b.imaginary, -tangent, b.real), fma(b.real, tangent, b.imaginary))
                half.append(turned.scaled(side * math.cos(angle), onto=a))
    return halves[0] + halves[1]


def _odd_butterfly(x: Sequence[Complex], sign: int) -> list[Complex]:
    """Opposite terms share a cosine and a sine, and so do opposite results."""
    count, places = len(x), range(1, len(x) // 2 + 1)
    sums, differences = ([x[place].plus(x[-place], side) for place in places] for side in (1, -1))
    y = [x[0]] * count
    for k in places:
        y[0] = y[0].plus(sums[k - 1])
        even, odd = x[0], None
        for place, total, difference in zip(places, sums, differences, strict=True):
            angle = 2 * math.pi * (k * place % count) / count
            even, odd = total.scaled(math.cos(angle), even), difference.scaled(math.sin(angle), odd)
        assert odd is not None
        y[k], y[-k] = even.plus_i(odd, sign), even.plus_i(odd, -sign)
    return y
