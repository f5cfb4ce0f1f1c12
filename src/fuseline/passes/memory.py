"""Planning memory: tensors whose lives do not overlap share a slot, and an update is put back in place."""

from __future__ import annotations

from collections import defaultdict

from fuseline.ir import dims
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.passes.buffers import Buffer, MemoryPlan
from fuseline.passes.groups import BESIDE, overwritten_input
from fuseline.prims.control import IF, LOOP, WRITE_BACK


def plan_memory(graph: Graph, all_on_heap: bool = False) -> MemoryPlan:
    """`all_on_heap` gives every tensor, inputs and outputs too, an allocation of its own that can be guarded."""
    planner = _MemoryPlanner(all_on_heap)
    for number, value in enumerate(graph.inputs):
        planner.plan.buffers[value] = planner.new_heap_slot() if all_on_heap else Buffer("input", number)
    outputs = [
        Buffer("output", number) if is_sized_at_entry(value) and not all_on_heap else planner.new_heap_slot()
        for number, value in enumerate(graph.outputs)
    ]
    write_backs = [node for node in graph.nodes if node.kind == WRITE_BACK]
    planner.written = {node.inputs[0]: node.inputs[1] for node in write_backs}
    planner.plan_block(graph, list(outputs))
    planner.plan_write_backs(graph)
    return planner.plan


def is_sized_at_entry(value: Value) -> bool:
    return all(symbol.hint is not None for size in value.shape for symbol in dims.symbols_of(size))


class _MemoryPlanner:
    def __init__(self, all_on_heap: bool) -> None:
        self.plan, self.all_on_heap = MemoryPlan(), all_on_heap
        self.owners: dict[Value, Value] = {}  # For a reshape or an update in place, the value whose memory it has.
        self.written: dict[Value, Value] = {}  # For an input of the graph, the result that it is left holding.
        self.free: dict[str, list[Buffer]] = {"arena": [], "heap": []}
        self.slot_bytes: dict[Buffer, int] = defaultdict(int)
        self.allocated: list[Buffer] = []
        self.in_other_task: set[Buffer] = set()  # Free, but for the loop that runs beside the one being planned.

    def owner(self, value: Value) -> Value:
        while value in self.owners:
            value = self.owners[value]
        return value

    def new_heap_slot(self) -> Buffer:
        self.plan.heap_slots += 1
        return Buffer("heap", self.plan.heap_slots - 1)

    def allocate(self, value: Value, on_heap: bool = False) -> Buffer:
        """The smallest free slot that is large enough, else the largest; among equals, the one likeliest in cache."""
        on_heap = on_heap or self.all_on_heap or not is_sized_at_entry(value)
        place = "heap" if on_heap else "arena"
        needed = dims.for_one_sample(dims.product(value.shape)) * value.dtype.itemsize
        free = self.free[place]
        if free := [slot for slot in free if slot not in self.in_other_task] if self.in_other_task else free:
            buffer = min(
                reversed(free), key=lambda slot: (self.slot_bytes[slot] < needed, abs(self.slot_bytes[slot] - needed))
            )
            self.free[place].remove(buffer)
        elif place == "heap":
            buffer = self.new_heap_slot()
        else:
            buffer = Buffer("arena", len(self.plan.arena))
            self.plan.arena.append([])
        if place == "arena":
            self.plan.arena[buffer.number].append(value)
        self.slot_bytes[buffer] = max(self.slot_bytes[buffer], needed)
        self.allocated.append(buffer)
        return buffer

    def plan_block(self, block: Block, destinations: list[Buffer | None], writable: tuple[Value, ...] = ()) -> None:
        buffers, nodes = self.plan.buffers, list(block.nodes)
        last_use = self._share_memory(block, nodes, writable)
        wanted: dict[Value, Buffer] = {}
        for value, destination in zip(block.outputs, destinations, strict=True):
            if destination is not None:
                wanted.setdefault(self.owner(value), destination)
        for target, result in self.written.items():
            if target.block is block and target.use_count == 1:  # Nothing reads it, so it is free from the start.
                wanted.setdefault(self.owner(result), buffers[target])
        expiring: dict[int, list[Buffer]] = defaultdict(list)
        for step, node in enumerate(nodes):
            earlier = len(self.allocated)
            for value in node.outputs:
                if value in self.owners:
                    buffers[value] = buffers[self.owner(value)]
                elif node.kind == "fsl::constant":
                    buffers[value] = Buffer("constant", len(self.plan.constants))
                    self.plan.constants.append(value)
                elif value in wanted and node.kind != LOOP:
                    buffers[value] = wanted[value]
                else:
                    buffers[value] = self.allocate(value, on_heap=node.kind == LOOP)
                    expiring[last_use[value]].append(buffers[value])
            if node.kind == IF:
                for branch in node.blocks:
                    self.plan_block(branch, [buffers[value] for value in node.outputs])
            elif node.kind == LOOP:
                expiring[step] += self._plan_loop(node)
            if BESIDE in node.attrs:
                self.in_other_task, self.plan.has_tasks = set(), True
            elif BESIDE in node.next.attrs:
                self.in_other_task = {*self.allocated[earlier:], *expiring[step]}
            for buffer in expiring.pop(step, ()):
                self.free[buffer.place].append(buffer)
        for buffer in expiring[len(nodes)]:
            self.free[buffer.place].append(buffer)
        self.plan.destinations[block] = destinations

    def plan_write_backs(self, graph: Graph) -> None:
        """A result that lies in another input is first set aside, since that input may be written before it is read."""
        buffers, copies = self.plan.buffers, []
        for target, result in self.written.items():
            source, destination = buffers[result], Buffer("input", graph.inputs.index(target))
            if source.place == "input" and source != destination:
                self.plan.write_backs.append((result, source, source := self.new_heap_slot()))
            copies.append((result, source, destination))
        self.plan.write_backs += copies

    def _plan_loop(self, node: Node) -> list[Buffer]:
        """A carried value has two slots, which trade places after each iteration. Gives those needed only inside."""
        body, buffers = node.blocks[0], self.plan.buffers
        iteration, *carried = body.inputs
        buffers[iteration] = self.allocate(iteration)
        buffers.update(zip(carried, (buffers[value] for value in node.outputs), strict=False))
        spares = [self.allocate(value, on_heap=True) for value in carried]
        destinations: list[Buffer | None] = [None, *spares, *[None] * (len(node.outputs) - len(carried))]
        self.plan_block(body, destinations, tuple(carried))
        for place, value in enumerate(carried, 1):
            if buffers[body.outputs[place]] == buffers[value]:
                destinations[place] = buffers[value]
        return [buffers[iteration], *spares]

    def _share_memory(self, block: Block, nodes: list[Node], writable: tuple[Value, ...]) -> dict[Value, int]:
        """Find the values that take over another's memory. Gives the last step at which each owner is needed."""
        last_use: dict[Value, int] = {}
        kept: list[Value] = []
        for step, node in enumerate((*nodes, block.end)):
            if node.kind == "fsl::reshape":
                self.owners[node.output] = self.owner(node.inputs[0])
            if node.kind == WRITE_BACK:
                kept.append(node.inputs[1])
            else:
                used = (*node.inputs, *node.captures(), *node.outputs)
                last_use.update((self.owner(value), step) for value in used)
        last_use.update((self.owner(value), len(nodes)) for value in kept)
        for step, node in enumerate(nodes):
            if (base := overwritten_input(node)) is None:
                continue
            owner = self.owner(base)
            is_ours = owner in writable or (owner.block is block and owner.node and owner.node.kind != "fsl::constant")
            is_ours = is_ours or (owner.block is block and self._leads_to_write_back(node, owner))
            if is_ours and last_use[owner] == step and self._reads(node, owner) == 1:
                self.owners[node.output], last_use[owner] = owner, last_use[node.output]
        return last_use

    def _leads_to_write_back(self, update: Node, owner: Value) -> bool:
        """An input is overwritten only by the updates that it is to be left with."""
        value = self.written.get(owner)
        while value is not None and value.node is not None and value.node is not update:
            value = value.node.inputs[0] if value.node.kind == "fsl::reshape" else overwritten_input(value.node)
        return value is not None and value.node is update

    def _reads(self, group: Node, owner: Value) -> int:
        assert group.subgraph is not None
        pairs = zip(group.inputs, group.subgraph.inputs, strict=True)
        return sum(inner.use_count for outer, inner in pairs if self.owner(outer) is owner)
