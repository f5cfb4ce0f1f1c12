"""Fast Fourier transforms, with a signal in each lane, so that the butterflies need no shuffle.

A unit takes a vector's worth of signals. Columns are read by the first pass and written by the last, and rows are
transposed on their way in and out. A real signal is taken for a complex one of half its length.
"""

from __future__ import annotations

from functools import partial

from fuseline.codegen import memory, transposing
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.fourier.butterflies import Complex
from fuseline.cpu.kernels.fourier.stockham import Stockham, mix_opposites
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices


class _Signals(Stockham):
    def __init__(self, frame: Frame, node: Node) -> None:
        self.outer, *plane = node.inputs[1].shape
        given, self.signals = plane[::-1] if node.attrs["from_rows"] else plane
        self.given = dims.nominal(given)  # It is never a symbol.
        scalars = self.given * len(node.inputs[1:]), node.attrs["count"] * (1 if node.attrs["to_real"] else 2)
        super().__init__(frame, node, max(scalars) + 2 * frame.target.lanes)  # Transposes move whole squares.

    def emit(self) -> tuple[Dim, Dim]:
        frame, from_rows, to_rows = self.frame, self.node.attrs["from_rows"], self.node.attrs["to_rows"]
        grid, is_real = [self.outer, dims.ceil_divide(self.signals, self.lanes)], len(self.parts) == 1
        size = self.length // 2 if is_real or self.to_real else self.length
        with frame.units(grid) as (outer, block):
            signal, site = frame.site(frame.sizes(block), self.lanes, self.signals, self.signals % self.lanes != 0)
            read, write = (
                partial(self._read_column, outer, signal, site),
                partial(self._write_column, outer, block, site),
            )
            reads_in_pass = not from_rows and not self.to_real
            writes_in_pass = not to_rows and (self.to_real or (not is_real and self.count == self.length))
            if from_rows:
                self._load_rows(outer, block)
            elif not reads_in_pass:
                with frame.loop(self.given) as place:
                    self.data[place] = read(place)
            if self.to_real:
                self._pack_spectrum()
            self.passes(size, source=read if reads_in_pass else None, sink=write if writes_in_pass else None)
            if is_real:
                self._unpack_spectrum()
            if to_rows:
                self._store_rows(outer, block)
            elif not writes_in_pass:
                with frame.loop(self.count) as place:
                    write(place, self.data[place])
        return dims.product(grid), dims.product(grid) * (size * (2 * size.bit_length() + 24))

    def _mix_opposites(self, sign: int) -> None:
        """All but the two ends."""
        data, half = self.data, self.length // 2
        with self.frame.loop(half // 2) as place:
            k = place + 1
            low, high = mix_opposites(data[k], data[half - k], self.root(k), sign)
            data[k], data[half - k] = (low, high) if sign > 0 else (low.scaled(0.5), high.scaled(0.5))

    def _pack_spectrum(self) -> None:
        first, last = self.data.load(0), self.data.load(self.length)
        self.data[0] = Complex(first + last, first - last)
        self._mix_opposites(1)

    def _unpack_spectrum(self) -> None:
        data, half, zero = self.data, self.length // 2, self.frame.code.constant(0, self.dtype)
        even, odd = data[0]
        data[0], data[half] = Complex(even + odd, zero), Complex(even - odd, zero)
        self._mix_opposites(-1)
        if self.count > half + 1:
            with self.frame.loop(self.count - half - 1) as place:
                data[half + 1 + place] = data[half - 1 - place].conjugate()

    def _read_column(self, outer: Dim, signal: Dim, site: VectorSite, place: Dim) -> Complex:
        places = (place, place) if len(self.parts) == 2 else (2 * place, 2 * place + 1)
        pairs = zip((self.parts[0], self.parts[-1]), places, strict=True)
        elements = (Elements(self.frame)(part, (outer, at, signal), site) for part, at in pairs)
        return Complex(*(x.code.spread(x, self.dtype, self.lanes) for x in elements))

    def _write_column(self, outer: Dim, block: Dim, site: VectorSite, place: Dim, z: Complex) -> None:
        def offset(row: Dim) -> Dim:
            return indices.linearize((outer, row, block * self.lanes), (self.outer, self.count, self.signals))

        if self.to_real:
            for half, x in enumerate(z):
                memory.store(self.output(offset(2 * place + half)), x, mask=site.mask)
        else:
            transposing.store_interleaved(self.output(2 * offset(place)), list(z), site.mask)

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

    def _store_rows(self, outer: Dim, block: Dim) -> None:
        lanes, pitch = self.lanes, self.count * (1 if self.node.attrs["to_real"] else 2)
        rows = dims.minimum(self.signals - block * lanes, lanes)
        with self.frame.loop(dims.ceil_divide(pitch, lanes)) as square:
            into = self.output((outer * self.signals + block * lanes) * pitch + square * lanes)
            columns = dims.minimum(pitch - square * lanes, lanes)
            self._transpose(self.data.address(square * lanes), into, pitch, rows, columns)


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    return (0, 0) if 0 in node.output.shape else _Signals(frame, node).emit()


KERNELS = [
    KernelSpec(
        ["fsl::fft"], _emit, lambda node, target: not node.attrs["folded"], absorbs=Absorbs.PRODUCERS, in_memory=[0]
    )
]
