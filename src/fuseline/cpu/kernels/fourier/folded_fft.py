"""The Fourier transform of one row at a time, which stays in the nearest cache.

The row is folded into a matrix of `FOLD` columns. Those are transformed side by side, across the lanes. After twiddles
and one transpose, so are the matrix's rows. A real signal is taken for a complex one of half its length.
"""

from __future__ import annotations

from fuseline.codegen import memory, transposing
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.fourier.butterflies import Complex
from fuseline.cpu.kernels.fourier.stockham import Buffer, Stockham, mix_opposites
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node, Value
from fuseline.ops.composites.fft import FOLD
from fuseline.passes.backend import Absorbs, KernelSpec


def _reversed(z: Complex) -> Complex:
    return Complex(*(x.code.shuffle(x, x, range(x.lanes)[::-1]) for x in z))


class _Row(Stockham):
    def __init__(self, frame: Frame, node: Node) -> None:
        is_halved = node.attrs["to_real"] or len(node.inputs) == 2
        self.size = node.attrs["length"] // (2 if is_halved else 1)  # In complex elements.
        self.vectors = self.size * node.output.dtype.itemsize // frame.target.vector_bytes
        super().__init__(frame, node, 2 * self.vectors + 2)

    def emit(self) -> tuple[Dim, Dim]:
        frame, rows = self.frame, self.node.output.shape[1]
        with frame.units([rows]) as (self.row,):
            self.start = self.row * dims.product(self.node.output.shape[2:])
            if self.to_real:
                self._stage_spectrum()
            source = (lambda at: self._mixed(self.data, at, 1)[0]) if self.to_real else self._read
            self.passes(self.size // FOLD, FOLD // self.lanes, source, self._twiddle)
            self._transpose()
            if len(self.parts) == 2:
                self.passes(FOLD, self.vectors // FOLD, sink=lambda at, z: self._write(at * self.lanes, z))
            else:
                self.passes(FOLD, self.vectors // FOLD, sink=lambda at, z: self._store_planar(self.spare, at, z))
                self._unpack()
        return rows, rows * self.vectors * (2 * self.size.bit_length() + 16)

    def _vector(self, part: Value, number: Dim) -> Register:
        place, site = self.frame.site(self.frame.sizes(number), self.lanes, part.shape[2])
        return self.frame.code.spread(Elements(self.frame)(part, (0, self.row, place), site), self.dtype, self.lanes)

    def _read(self, at: Dim) -> Complex:
        if len(self.parts) == 2:
            return Complex(*(self._vector(part, at) for part in self.parts))
        a, b = (self._vector(self.parts[0], 2 * at + half) for half in (0, 1))
        return Complex(*(a.code.shuffle(a, b, range(first, 2 * self.lanes, 2)) for first in (0, 1)))

    def _write(self, place: Dim, z: Complex) -> None:
        transposing.store_interleaved(self.output(self.start + 2 * place), list(z), None)

    def _twiddle(self, at: Dim, z: Complex) -> None:
        self.spare[at] = z.times(*self.root(self.length + at * self.lanes, self.lanes))

    def _transpose(self) -> None:
        lanes, across, down = self.lanes, FOLD // self.lanes, self.vectors // FOLD
        with self.frame.nest([down, across, 2]) as (row, column, part):
            square = [self.data.load(2 * ((row * lanes + lane) * across + column) + part) for lane in range(lanes)]
            for lane, x in enumerate(transposing.transposed(square)):
                self.spare.store(2 * ((column * lanes + lane) * down + row) + part, x)
        self.swap()

    # A spectrum is read from both ends, so it is kept planar: all the real parts, and then the imaginary ones.

    def _store_planar(self, buffer: Buffer, at: Dim, z: Complex) -> None:
        buffer.store(at, z.real)
        buffer.store(self.vectors + 1 + at, z.imaginary)

    def _planar(self, buffer: Buffer, place: Dim) -> Complex:
        return Complex(buffer.load(0, place), buffer.load(self.vectors + 1, place))

    def _mixed(self, buffer: Buffer, at: Dim, sign: int) -> tuple[Complex, Complex]:
        place = at * self.lanes
        mirror = _reversed(self._planar(buffer, self.size + 1 - self.lanes - place))
        return mix_opposites(self._planar(buffer, place), mirror, self.root(place, self.lanes), sign)

    def _stage_spectrum(self) -> None:
        frame, buffer = self.frame, self.data
        with frame.loop(self.vectors) as at:
            self._store_planar(buffer, at, self._read(at))
        memory.store(
            buffer.address(self.vectors), Elements(frame)(self.parts[0], (0, self.row, self.size), VectorSite())
        )
        for end in (0, self.size):
            memory.store(buffer.address(self.vectors + 1, end), frame.code.constant(0, self.dtype))

    def _unpack(self) -> None:
        size, code = self.size, self.frame.code
        self._store_planar(self.data, self.vectors, self._planar(self.data, 0))
        with self.frame.loop(self.vectors // 2) as at:
            low, high = self._mixed(self.data, at, -1)
            self._write(at * self.lanes, low.scaled(0.5))
            self._write(size + 1 - self.lanes - at * self.lanes, _reversed(high.scaled(0.5)))
        real, imaginary = (code.extract(x, 0) for x in self._planar(self.data, size // 2))
        zero = code.constant(0, self.dtype)
        for offset, x in {size: real, size + 1: imaginary * self.sign, 1: zero, 2 * size + 1: zero}.items():
            memory.store(self.output(self.start + offset), x)


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    return (0, 0) if 0 in node.output.shape else _Row(frame, node).emit()


KERNELS = [
    KernelSpec(["fsl::fft"], _emit, lambda node, target: node.attrs["folded"], absorbs=Absorbs.PRODUCERS, in_memory=[0])
]
