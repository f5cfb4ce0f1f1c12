"""Stockham's passes of a Fourier transform, which go back and forth between two buffers and keep the natural order."""

from __future__ import annotations

from collections.abc import Callable

from fuseline.codegen import memory
from fuseline.codegen.frame import Frame
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.fourier.butterflies import Complex, butterfly, radices_of
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import DType
from fuseline.prims.movement import VIEWS
from fuseline.structs import frozen

_CHEAP = frozenset(f"fsl::{name}" for name in ("add", "sub", "mul", "neg", "cast", "constant", "pad"))
_MOST_REPEATED = 12

Source = Callable[[Dim], Complex]
Sink = Callable[[Dim, Complex], None]


@frozen
class Buffer:
    """Vectors in scratch. A complex element is two neighbours."""

    frame: Frame
    start: Register
    dtype: DType
    lanes: int

    def address(self, vector: Dim, lane: Dim = 0) -> Register:
        return self.frame.sizes.address(self.start, vector * self.lanes + lane, self.dtype)

    def load(self, vector: Dim, lane: Dim = 0) -> Register:
        return memory.load(self.address(vector, lane), self.dtype, self.lanes)

    def store(self, vector: Dim, x: Register) -> None:
        memory.store(self.address(vector), x.code.spread(x, self.dtype, self.lanes))

    def __getitem__(self, place: Dim) -> Complex:
        return Complex(self.load(2 * place), self.load(2 * place + 1))

    def __setitem__(self, place: Dim, z: Complex) -> None:
        self.store(2 * place, z.real)
        self.store(2 * place + 1, z.imaginary)


class Stockham:
    """What the kernels of an `fsl::fft` share. `data` holds the latest values."""

    def __init__(self, frame: Frame, node: Node, vectors: int) -> None:
        self.frame, self.node, self.dtype, self.parts = frame, node, node.output.dtype, node.inputs[1:]
        self.lanes = frame.target.vector_bytes // self.dtype.itemsize
        self.length: int = node.attrs["length"]
        self.count, self.to_real = node.attrs["count"], node.attrs["to_real"]
        self.sign = 1 if node.attrs["inverse"] else -1
        self.data, self.spare = (
            Buffer(frame, frame.scratch(vectors * self.lanes, self.dtype), self.dtype, self.lanes) for _ in range(2)
        )

    def root(self, place: Dim, lanes: int = 1) -> Complex:
        """From the node's table, which starts with the powers of the root of unity."""
        table = self.node.inputs[0]
        starts = (
            self.frame.sizes.address(self.frame.pointer(table), at, self.dtype)
            for at in (place, table.shape[1] + place)
        )
        return Complex(*(memory.load(start, self.dtype, lanes, constant=True) for start in starts))

    def output(self, offset: Dim) -> Register:
        return self.frame.sizes.address(self.frame.argument("output"), offset, self.dtype)

    def swap(self) -> None:
        self.data, self.spare = self.spare, self.data

    def _is_costly(self) -> bool:
        """Whether the operands take so much code that a copy for each term of a butterfly would be slow to compile."""
        kinds = [node.kind for node in self.frame.graph.nodes if node.kind not in VIEWS and node is not self.node]
        return len(kinds) > _MOST_REPEATED or not _CHEAP.issuperset(kinds)

    def passes(self, length: int, together: int = 1, source: Source | None = None, sink: Sink | None = None) -> None:
        """Transform `together` interleaved signals. `source` and `sink` stand for the buffers at the two ends.

        Each pass leaves `radix` times as many transforms to do, which are that much shorter.
        """
        frame, done = self.frame, 1
        if source and self._is_costly():
            with frame.loop(length * together) as place:
                self.spare[place] = source(place)
            self.swap()
            source = None
        for radix in radices_of(length, frame.target.registers):
            left, width = length // done // radix, done * together
            read = source if source and done == 1 else self.data.__getitem__
            write = sink if sink and left == 1 else self.spare.__setitem__
            with frame.loop(left) as place, frame.loop(width) as which:
                terms = [read((place + left * term) * width + which) for term in range(radix)]
                for k, z in enumerate(butterfly(terms, self.sign)):
                    if k and left > 1:
                        z = z.times(*self.root(place * (k * done * self.length // length)))
                    write((place * radix + k) * width + which, z)
            self.swap()
            done *= radix


def mix_opposites(low: Complex, high: Complex, root: Complex, sign: int) -> tuple[Complex, Complex]:
    """Between two mirrored coefficients of a real signal, and those of the complex one that its pairs of samples make.

    A `sign` of 1 goes to the complex signal. One of -1 goes back, and gives twice the coefficients.
    """
    even, odd = low.plus(high.conjugate()), low.plus(high.conjugate(), -1).times(*root)
    return even.plus_i(odd, sign), even.plus_i(odd, -sign).conjugate()
