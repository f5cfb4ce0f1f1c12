"""Fast Fourier transforms, with a signal in each lane, so that the butterflies need no shuffle.

A unit copies a vector's worth of signals into scratch, transposed if they are rows. Stockham's passes then go back and
forth between two buffers, in natural order. A real signal is taken for a complex one of half its length.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuseline.codegen import memory, transposing
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.butterflies import Complex, butterfly, radices_of
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import DType
from fuseline.passes.backend import Absorbs, KernelSpec


@dataclass(frozen=True)
class _Buffer:
    """Vectors in scratch. A complex element is two neighbours."""

    frame: Frame
    start: Register
    dtype: DType
    lanes: int

    def address(self, vector: Dim) -> Register:
        return self.frame.sizes.address(self.start, vector * self.lanes, self.dtype)

    def load(self, vector: Dim) -> Register:
        return memory.load(self.address(vector), self.dtype, self.lanes)

    def store(self, vector: Dim, x: Register) -> None:
        memory.store(self.address(vector), x.code.spread(x, self.dtype, self.lanes))

    def __getitem__(self, place: Dim) -> Complex:
        return Complex(self.load(2 * place), self.load(2 * place + 1))

    def __setitem__(self, place: Dim, z: Complex) -> None:
        self.store(2 * place, z.real)
        self.store(2 * place + 1, z.imaginary)


class _Transform:
    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.node, self.dtype = frame, node, node.output.dtype
        self.parts, self.lanes = node.inputs[1:], frame.target.vector_bytes // self.dtype.itemsize
        self.length, self.count = node.attrs["length"], node.attrs["count"]
        self.sign = 1 if node.attrs["inverse"] else -1
        self.outer, *plane = self.parts[0].shape
        given, self.signals = plane[::-1] if node.attrs["from_rows"] else plane
        self.given = dims.nominal(given)  # It is never a symbol.
        room = 2 * max(
            self.count * (not node.attrs["to_real"]), self.length // 2 + 1, self.given * (len(self.parts) - 1)
        )
        room += 2 * self.lanes  # Transposes move whole blocks.
        self.data, self.spare = (
            _Buffer(frame, frame.scratch(room * self.lanes, self.dtype), self.dtype, self.lanes) for _ in range(2)
        )

    def emit(self) -> tuple[Dim, Dim]:
        frame, attrs, half = self.frame, self.node.attrs, self.length // 2
        grid = [self.outer, dims.ceil_divide(self.signals, self.lanes)]
        with frame.units(grid) as (outer, block):
            (self._load_rows if attrs["from_rows"] else self._load_columns)(outer, block)
            if attrs["to_real"]:
                self._pack_spectrum()
                self._passes(half)
            elif len(self.parts) == 1:
                self._passes(half)
                self._unpack_spectrum()
            else:
                self._passes(self.length)
            (self._store_rows if attrs["to_rows"] else self._store_columns)(outer, block)
        return dims.product(grid), dims.product(grid) * (self.length * (2 * self.length.bit_length() + 12))

    def _root(self, power: Dim) -> tuple[Register, Register]:
        table, sizes = self.frame.pointer(self.node.inputs[0]), self.frame.sizes
        real, imaginary = (
            memory.load(sizes.address(table, 2 * power + part, self.dtype), self.dtype, constant=True)
            for part in (0, 1)
        )
        return real, imaginary

    def _passes(self, length: int) -> None:
        """Each pass turns `done` interleaved transforms into `radix` times as many, which are that much shorter."""
        frame, done = self.frame, 1
        for radix in radices_of(length, frame.target.registers):
            left = length // done // radix
            with frame.loop(left) as place, frame.loop(done) as which:
                terms = [self.data[(place + left * term) * done + which] for term in range(radix)]
                for k, z in enumerate(butterfly(terms, self.sign)):
                    if k and left > 1:
                        z = z.times(*self._root(place * (k * done * self.length // length)))
                    self.spare[(place * radix + k) * done + which] = z
            self.data, self.spare, done = self.spare, self.data, done * radix

    def _mix_opposites(self, sign: int, scale: float) -> None:
        """Part the spectra of the even and the odd samples, or join them. Only the ends are left to do."""
        data, half = self.data, self.length // 2
        with self.frame.loop(half // 2) as place:
            k = place + 1
            a, b = data[k], data[half - k].conjugate()
            even, odd = a.plus(b), a.plus(b, -1).times(*self._root(k))
            low, high = even.plus_i(odd, sign), even.plus_i(odd, -sign).conjugate()
            data[k], data[half - k] = (low, high) if scale == 1 else (low.scaled(scale), high.scaled(scale))

    def _pack_spectrum(self) -> None:
        first, last = self.data.load(0), self.data.load(self.length)
        self.data[0] = Complex(first + last, first - last)
        self._mix_opposites(1, 1)

    def _unpack_spectrum(self) -> None:
        data, half, zero = self.data, self.length // 2, self.frame.code.constant(0, self.dtype)
        even, odd = data[0]
        data[0], data[half] = Complex(even + odd, zero), Complex(even - odd, zero)
        self._mix_opposites(-1, 0.5)
        if self.count > half + 1:
            with self.frame.loop(self.count - half - 1) as place:
                data[half + 1 + place] = data[half - 1 - place].conjugate()

    def _load_columns(self, outer: Dim, block: Dim) -> None:
        def load(signal: Dim, site: VectorSite) -> None:
            with self.frame.loop(self.given) as place:
                for which, part in enumerate(self.parts):
                    element = Elements(self.frame)(part, (outer, place, signal), site)
                    self.data.store(place * len(self.parts) + which, element)

        self.frame.vectors(self.signals, self.lanes, load, (block, 1))

    def _load_rows(self, outer: Dim, block: Dim) -> None:
        """Lanes that have no signal repeat the last one: what scratch held might be subnormal, and slow."""
        frame, lanes, step = self.frame, self.lanes, len(self.parts)
        with frame.loop(lanes) as lane:
            signal = frame.named(dims.minimum(block * lanes + lane, self.signals - 1), self.signals)

            def stage(place: Dim, site: VectorSite) -> None:
                assert site.block is not None
                for which, part in enumerate(self.parts):
                    element = Elements(frame)(part, (outer, signal, place), site)
                    self.spare.store((site.block * step + which) * lanes + lane, element)

            frame.vectors(self.given, lanes, stage)
        with frame.loop(dims.ceil_divide(self.given, lanes)) as square:
            for which in range(step):
                source = self.spare.address((square * step + which) * lanes)
                self._transpose(source, self.data.address(square * step * lanes + which), step * lanes, lanes, lanes)

    def _transpose(self, square: Register, into: Register, *pitch_rows_columns: Dim) -> None:
        function = transposing.transpose_function(self.frame.code.module, self.dtype)
        self.frame.code.call(function, None, square, into, *map(self.frame.sizes, pitch_rows_columns))

    def _output(self, offset: Dim) -> Register:
        return self.frame.sizes.address(self.frame.argument("output"), offset, self.dtype)

    def _store_rows(self, outer: Dim, block: Dim) -> None:
        lanes, pitch = self.lanes, self.count * (1 if self.node.attrs["to_real"] else 2)
        rows = dims.minimum(self.signals - block * lanes, lanes)
        with self.frame.loop(dims.ceil_divide(pitch, lanes)) as square:
            into = self._output((outer * self.signals + block * lanes) * pitch + square * lanes)
            columns = dims.minimum(pitch - square * lanes, lanes)
            self._transpose(self.data.address(square * lanes), into, pitch, rows, columns)

    def _store_columns(self, outer: Dim, block: Dim) -> None:
        def store(signal: Dim, site: VectorSite) -> None:
            with self.frame.loop(self.count) as place:
                offset = (outer * self.count + place) * self.signals + block * self.lanes
                if self.node.attrs["to_real"]:
                    memory.store(self._output(offset), self.data.load(place), mask=site.mask)
                else:
                    transposing.store_interleaved(self._output(2 * offset), list(self.data[place]), site.mask)

        self.frame.vectors(self.signals, self.lanes, store, (block, 1))


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    return (0, 0) if 0 in node.output.shape else _Transform(frame, node).emit()


KERNELS = [KernelSpec(["fsl::fft"], _emit, absorbs=Absorbs.PRODUCERS, in_memory=[0])]
