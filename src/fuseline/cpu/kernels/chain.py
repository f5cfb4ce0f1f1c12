"""A chain of convolutions as one kernel, a row of the image at a time, so that no whole image lies between two of them.

Each stage, a convolution and its epilogue, is an ordinary kernel for one row. It reads a window that slides down a
buffer of a few rows, which the stage before it fills on demand. Padding above and below is rows of zeros there.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fuseline.codegen import memory
from fuseline.codegen.frame import Input, Kernel
from fuseline.codegen.registers import Register
from fuseline.cpu.kernel_cache import KernelFrame
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr, Shape
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.sealed import Contents
from fuseline.ir.types import INT64, UINT8, DType, TensorType
from fuseline.passes.backend import KernelSpec
from fuseline.passes.groups import FUSED
from fuseline.target import Target

_SLIDES = 4  # A window moves down its buffer this often before its rows are copied back to the top.
_NO_ROW = -(2**40)


def convolutions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.kind == "fsl::conv"]


def _span(conv: Node) -> int:
    """How many rows of its input one row of the result reads."""
    return int((dims.nominal(conv.inputs[1].shape[0]) - 1) * conv.attrs["dilations"][0] + 1)


def _one_row(shape: Shape) -> Shape:
    return (1,) * len(shape[:-2]) + shape[-2:]


def _row_bytes(value: Value) -> Dim:
    return dims.product(value.shape[-2:]) * value.dtype.itemsize


def _row_graph(conv: Node, result: Value) -> tuple[Graph, list[Value]]:
    """The group that computes one row of `result`, and the value that each of its inputs is a part of."""
    graph, (x, weight), sources = Graph(), conv.inputs, list(conv.inputs)
    window = graph.add_input(TensorType(x.dtype, (1, _span(conv), *x.shape[2:])))
    twins = {x: window, weight: graph.add_input(weight.type)}

    def twin(value: Value) -> Value:
        if value not in twins:
            row = TensorType(value.dtype, _one_row(value.shape))
            if value.node is None:
                sources.append(value)
                twins[value] = graph.add_input(row)
            else:
                attrs = dict(value.node.attrs)
                if value.node is conv:
                    attrs.update((side, (0, attrs[side][1])) for side in ("before", "after"))
                twins[value] = graph.append(
                    Node(value.node.kind, list(map(twin, value.node.inputs)), [row], attrs)
                ).output
        return twins[value]

    graph.outputs = [twin(result)]
    return graph, sources


@dataclass
class _Stage:
    conv: Node
    kernel: Kernel
    sources: list[Value]
    arguments: Register
    scratch: Register


@dataclass
class _RowBuffer:
    """Rows of a stage's input. `words` holds two row numbers: the buffer's first, and the next to be computed."""

    rows: Register
    capacity: int
    words: Register


class _Chain:
    def __init__(self, frame: KernelFrame) -> None:
        self.frame, self.result, convs = frame, frame.graph.outputs[0], convolutions(frame.graph)
        self.expected = frame.thread_word()  # The unit that this thread's buffers are ready for.
        self.stages: list[_Stage] = []
        self.buffers: dict[Node, _RowBuffer] = {}
        results = [*(conv.inputs[0] for conv in convs[1:]), self.result]
        for conv, result, stored in zip(convs, results, frame.variant, strict=True):
            graph, sources = _row_graph(conv, result)
            kernel = frame.cache.nested(graph, stored)
            arguments, scratch = frame.scratch(len(kernel.arguments), INT64), frame.scratch(kernel.scratch, UINT8)
            self.stages.append(_Stage(conv, kernel, sources, arguments, scratch))
        for conv in convs[1:]:
            stride = conv.attrs["strides"][0]
            capacity = _span(conv) + (_SLIDES - 1) * stride * (_span(conv) > stride)
            rows = frame.scratch(capacity * _row_bytes(conv.inputs[0]), UINT8)
            self.buffers[conv] = _RowBuffer(rows, capacity, frame.scratch(2, INT64))

    def emit(self) -> None:
        frame, code, sizes = self.frame, self.frame.code, self.frame.sizes
        with frame.units(self.result.shape[:2]) as (image, row):
            unit = sizes(image * self.result.shape[1] + row)
            with code.when(sizes(row).eq(0) | memory.read_word(self.expected, 0).ne(unit)):
                for buffer in self.buffers.values():
                    memory.store(buffer.words, code.constant(_NO_ROW, INT64, 2))
            memory.write_word(self.expected, 0, unit + 1)
            self._make(
                len(self.stages) - 1, image, row, self._row_of(self.result, frame.argument("output"), image, row)
            )

    def _row_of(self, value: Value, pointer: Register, image: Dim, row: Dim) -> Register:
        """The address of a row of a tensor, which may be one that broadcasts."""
        images, rows = ((1,) * 4 + value.shape)[-4:-2]
        number = (0 if images == 1 else image) * rows + (0 if rows == 1 else row)
        return self.frame.sizes.address(pointer, number * _row_bytes(value), UINT8)

    def _make(self, place: int, image: Dim, row: Dim, into: Register) -> None:
        frame, stage = self.frame, self.stages[place]
        conv, kernel = stage.conv, stage.kernel
        top = row * conv.attrs["strides"][0] - conv.attrs["before"][0]
        if place:
            window = self._slide(place, image, frame.sizes(top))
        else:  # The first stage has no padding above or below.
            window = self._row_of(conv.inputs[0], frame.pointer(conv.inputs[0]), image, top)
        for field, argument in enumerate(kernel.arguments):
            if isinstance(argument, (Expr, int)):
                word = frame.sizes(argument)
            elif not isinstance(argument, Input):
                word = into if argument == "output" else frame.argument(argument)
            elif argument.position == 0:
                word = window
            else:
                source = stage.sources[argument.position]
                word = frame.pointer(source, argument.packing)
                word = word if argument.position == 1 else self._row_of(source, word, image, row)
            memory.write_word(stage.arguments, field, word)
        frame.code.call(kernel.name, None, stage.arguments, 0, frame.sizes(kernel.units), stage.scratch)

    def _slide(self, place: int, image: Dim, top: Register) -> Register:
        """Bring the rows from `top` on into a stage's buffer, and give their address."""
        frame, code, conv = self.frame, self.frame.code, self.stages[place].conv
        buffer, height, length = self.buffers[conv], conv.inputs[0].shape[1], _row_bytes(conv.inputs[0])

        def address(row: Register) -> Register:
            return memory.offset(buffer.rows, (row - memory.read_word(buffer.words, 0)) * frame.sizes(length))

        missing, bottom = code.intrinsic("smax", memory.read_word(buffer.words, 1), top), top + _span(conv)
        with code.when(bottom - memory.read_word(buffer.words, 0) > buffer.capacity):
            code.call("copy", None, buffer.rows, address(top), (missing - top) * frame.sizes(length))
            memory.write_word(buffer.words, 0, top)
        with code.loop(missing, bottom, trips=conv.attrs["strides"][0]) as row:
            is_inside = (row >= 0) & (row < frame.sizes(height))
            with code.when(is_inside):
                self._make(place - 1, image, frame.symbol(row, height), address(row))
            with code.when(~is_inside):
                x, zeros = conv.inputs[0], address(row)
                frame.vectors(
                    dims.product(x.shape[2:]),
                    frame.target.lanes,
                    lambda at, site: frame.write(zeros, at, code.constant(0, x.dtype), x.dtype, site),
                )
        memory.write_word(buffer.words, 1, bottom)
        return address(top)


def _emit(frame: KernelFrame, group: Node) -> tuple[Dim, Dim]:
    chain = _Chain(frame)
    chain.emit()
    work = sum(dims.product(stage.conv.output.shape[:2]) * stage.kernel.work for stage in chain.stages)
    return dims.product(chain.result.shape[:2]), work


def _is_chain(group: Node, target: Target) -> bool:
    return group.subgraph is not None and len(convolutions(group.subgraph)) > 1


def _weight_storage(group: Node, constants: Mapping[Value, Contents], target: Target) -> tuple[DType | None, ...]:
    """Each stage's variant: the type that its weights are packed in, if they are constant."""
    assert group.subgraph is not None
    weights = (conv.inputs[1] for conv in convolutions(group.subgraph))
    return tuple(weight.dtype if weight in constants else None for weight in weights)


KERNELS = [KernelSpec([FUSED], _emit, _is_chain, variant=_weight_storage)]
