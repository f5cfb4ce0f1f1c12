import random

import pytest
import torch
from support.script_graphs import guard_every_use
from torch.nn import functional

from fuseline import ir
from fuseline.ir.types import TENSOR, TensorType, implies
from fuseline.passes.guards import eliminate_guards

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def guarded_values(graph):
    eliminate_guards(graph)
    graph.verify()
    return [node.inputs[0] for node in graph.walk() if node.kind == "prim::Guard"]


WEIGHT, ROWS = torch.ones(5, 3, 3, 3), torch.tensor([[0, 1], [1, 0]])
LSTM = torch.nn.LSTM(6, 2, batch_first=True, bidirectional=True).requires_grad_(False)
GRU = torch.nn.GRU(6, 2).requires_grad_(False)
attend = functional.scaled_dot_product_attention
FUNCTIONS = {
    "pointwise": lambda x: torch.tanh(x * 2 + x).sigmoid() / x.exp() - 1,
    "comparison": lambda x: ((x > 0) & (x <= 1) | (x == 2)) ^ ~(x != 3),
    "cast": lambda x: x.to(torch.float64).type_as(x).long(),
    "add_": lambda x: x.neg().add_(x).add_(1).relu(),
    "t and mm": lambda x: torch.mm(x[0, 0].t(), x[1, 1]).t(),
    "min and max": lambda x: (x.min(), x.max(1)[0], x.min(2, keepdim=True)[1], torch.max(x, x)),
    "convolution": lambda x: functional.conv2d(x, WEIGHT, WEIGHT[:, 0, 0, 0], padding=1),
    "pooling": lambda x: (
        functional.max_pool2d(x, 2),
        functional.avg_pool2d(x, 2),
        functional.adaptive_avg_pool2d(x, 2),
    ),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1)),
    "views": lambda x: x[:, 1:2].squeeze(1).unsqueeze(0).flatten(2),
    "argmax": lambda x: (x.argmax(), x.argmax(1)),
    "cat": lambda x: torch.cat([x, x.relu()], 1),
    "clamp and where": lambda x: torch.where(x > 0, x.clamp(0, 1), x),
    "chunk": lambda x: torch.mul(*x.chunk(2, 3)),
    "broadcast_tensors": lambda x: torch.add(*torch.broadcast_tensors(x, x[0, 0, 0])),
    "random": lambda x: (torch.rand_like(x), torch.multinomial(x[0, 0].abs() + 1, 2)),
    "sizes": lambda x: x.reshape(x.size(0) * x.size(1), -1),
    "reshape to the same shape": lambda x: x[:1].transpose(1, 2).reshape(1, 4, 3, 6),
    "a number's power": lambda x: 2**x,
    "stack": lambda x: (torch.stack([x, x], 1), torch.stack([x, x], 4)),
    "pooling without a batch": lambda x: (functional.avg_pool3d(x, 2), functional.adaptive_avg_pool3d(x, 2)),
    "a number and an axis of size 1": lambda x: x[:1].transpose(0, 1) > 0,
    "index": lambda x: (x[ROWS[0]], x[..., ROWS.t()], x[ROWS, :, ROWS[0]], x[:, ROWS[0, :1]]),
    "attention": lambda x: [
        attend(x.transpose(1, 2), x.transpose(1, 2), x.transpose(1, 2)),
        attend(x.transpose(1, 2), x.transpose(1, 2), x.transpose(1, 2)[..., :2]),
        attend(x, x, x, torch.ones(4, 4)),
    ],
    "recurrence": lambda x: (LSTM(x[0])[0], *GRU(x[0])),
    "bags": lambda x: functional.embedding_bag(ROWS, x[0, 0], mode="sum"),
    "like a plain tensor": lambda x: (WEIGHT.type_as(x), WEIGHT[0, 0, 0, 0].expand_as(x)),
    "broadcast with a plain tensor": lambda x: torch.broadcast_tensors(x, WEIGHT[0, 0, 0, 0]),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "requires grad": lambda x: x.requires_grad_(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_the_input_of_a_traced_graph_stays_guarded(name, layout):
    if (name, layout) == ("convolution", "requires grad"):
        pytest.skip("a trace wrongly records that a convolution's result needs no gradient, so its guard must stay")
    traced = torch.jit.trace(FUNCTIONS[name], LAYOUTS[layout](torch.ones(2, 3, 4, 6)), check_trace=False)
    graph = ir.parse(str(traced.inlined_graph))
    guard_every_use(graph)
    assert guarded_values(graph) == list(graph.inputs), str(graph)


def remaining(body):
    graph = ir.parse(
        "graph(%a : Tensor, %stated : Float(4, 8), %n : int, %f : float, %flag : bool,"
        "%number : Scalar, %limit : float?, %bias : Tensor?):\n"
        "%none = prim::Constant()\n%one = prim::Constant[value=1]()\n"
        f"%x : Float(4, 8, strides=[8, 1], requires_grad=0, device=cpu) = prim::Guard(%a)\n{body}\nreturn ()"
    )
    return [value.name for value in guarded_values(graph)][1:]


@pytest.mark.parametrize(
    ("producer", "stays"),
    [
        ("%y = aten::mul(%x, %f)", False),
        ("%y = aten::softmax(%x, %n, %none)", False),
        ("%y = aten::clamp(%x, %f, %f)", False),
        ("%y = aten::clamp(%x, %number, %limit)", False),
        ("%y = aten::clamp(%x, %limit, %limit)", False),
        ("%y = aten::add(%x, %x, %number)", False),
        ("%y = aten::mul(%x, %number)", True),  # It may be complex.
        ("%y = aten::pow(%x, %number)", True),
        ("%y = aten::leaky_relu(%x, %f)", False),
        ("%y = aten::hardtanh(%x, %f, %f)", False),
        ("%y = aten::_cast_Float(%x, %flag)", False),
        ("%y = aten::add_(%x, %stated, %one)", False),
        ("%y = aten::to(%x, %n, %flag, %flag, %none)", True),
        ("%y, %z = prim::ConstantChunk[chunks=2, dim=0](%x)", True),
        (
            "%c = prim::ListConstruct(%x, %x)\n%d = aten::cat(%c, %one)\n"
            "%y, %z = prim::ConstantChunk[chunks=2, dim=1](%d)",
            False,
        ),
        ("%y = aten::relu(%stated)", True),
        ("%y = aten::slice(%x, %one, %none, %n, %one)", True),
        ("%y = aten::gt(%x, %f)", True),
        ("%y = my::unknown(%x)", True),
        ("%w = aten::t_(%stated)\n%y = aten::relu(%x)", True),
        ("%w = my::unknown(%x)\n%y = aten::relu(%x)", True),
        ("%w = aten::add_(%x, %stated, %one)\n%y = aten::relu(%x)", False),
        ("%y = aten::relu(%x)\n%w = aten::unsqueeze_(%y, %one)", True),
        ("%y = aten::relu(%x)\n%w = aten::add(%stated, %stated, %one, %y)", True),
        ("%l = prim::ListConstruct(%x)\n%m : Tensor[] = aten::append(%l, %x)\n%y = aten::cat(%l, %one)", True),
    ],
)
def test_a_guard_stays_unless_its_type_is_proved(producer, stays):
    assert remaining(f"{producer}\n%y.1 : Float(4, 8) = prim::Guard(%y)") == (["y"] if stays else [])


def test_a_write_can_make_a_tensor_require_a_gradient():
    guard = "%y.1 : Float(4, 8, requires_grad=0) = prim::Guard(%y)"
    assert remaining(f"%y = aten::relu(%x)\n%w = aten::add_(%y, %stated, %one)\n{guard}") == ["y"]
    assert remaining(f"%y = aten::relu(%x)\n%w = aten::add_(%y, %x, %one)\n{guard}") == []


def test_a_flag_proves_what_holds_either_way():
    argmax = "%y = aten::argmax(%x, %one, %flag)\n%y.1 : {} = prim::Guard(%y)"
    assert (remaining(argmax.format("LongTensor")), remaining(argmax.format("Long(4)"))) == ([], ["y"])


def test_an_unguarded_bias_settles_all_but_requires_grad():
    convolution = (
        "%w : Float(2, 4, 1, requires_grad=0) = prim::Constant[value=<Tensor>]()\n%ones = prim::ListConstruct(%one)\n"
        "%y = aten::conv1d(%x, %w, %bias, %ones, %ones, %ones, %one)\n%y.1 : Float(2, 10{}) = prim::Guard(%y)"
    )
    assert (remaining(convolution.format("")), remaining(convolution.format(", requires_grad=0"))) == ([], ["y"])


def test_a_move_changes_the_device():
    moved = "%z : Float(2, device=cuda:0) = prim::Guard(%stated)\n%y = aten::cpu(%z)\n%y.1 : Float(2, device={}) = "
    moved += "prim::Guard(%y)"
    assert "y" in remaining(moved.format("cuda:0"))
    assert "y" not in remaining(moved.format("cpu"))


def test_a_later_iteration_sees_an_earlier_one_reshape():
    body = "%y = aten::relu(%x)\n%y.1 : Float(4, 8) = prim::Guard(%y)\n%w = aten::{}(%x)"
    loop = f"= prim::Loop(%n, %flag)\nblock0(%i : int):\n{body}\n-> (%flag)"
    assert (remaining(loop.format("t_")), remaining(loop.format("neg_"))) == (["y"], [])


def test_conditions_of_lowering_that_are_true_or_repeated_go():
    guards = "\n".join(f"= fsl::guard[condition={condition}]()" for condition in ("(n < 8)", "1", "(n < 8)", "(n < 9)"))
    graph = ir.parse(f"graph(%x : Float(n)):\n{guards}\nreturn (%x)")
    eliminate_guards(graph)
    assert [str(node.attrs["condition"]) for node in graph.nodes] == ["(n < 8)", "(n < 9)"]


class Refused(Exception):
    pass


def type_of(x):
    return TensorType(x.detach().numpy().dtype, tuple(x.shape), x.stride(), x.requires_grad, "cpu")


def evaluate(block, values, observed=None):
    """Runs a block with eager PyTorch. Given `observed`, guards record the first type that they meet and pass."""
    for node in block.nodes:
        inputs = [values[value] for value in node.inputs]
        if node.kind == "prim::If":
            evaluate(taken := node.blocks[not inputs[0]], values, observed)
            values[node.output] = values[taken.outputs[0]]
        elif node.kind == "prim::Loop":
            for _ in range(2):
                evaluate(node.blocks[0], values, observed)
        elif node.kind == "prim::Guard":
            if observed is not None:
                observed.setdefault(node, type_of(inputs[0]))
            elif not implies(type_of(inputs[0]), node.output.type):
                raise Refused
            values[node.output] = inputs[0]
        else:
            values[node.output] = getattr(torch.ops.aten, node.kind.removeprefix("aten::"))(*inputs)


def random_block(choices, block, tensors, flag, size):
    tensors = list(tensors)

    def operand():
        value = choices.choice(tensors)
        return block.append(ir.Node("prim::Guard", [value], [TENSOR])).output if choices.random() < 0.8 else value

    for _ in range(size):
        name = choices.choice(["neg", "t", "mul", "mul", "mm", "sum", "contiguous", "t_", "mul_", "If", "Loop"])
        if name == "If" and size > 2:
            node = block.append(ir.Node("prim::If", [flag], [TENSOR]))
            for inner in (node.add_block(), node.add_block()):
                inner.outputs = [random_block(choices, inner, tensors, flag, 2)]
            tensors.append(node.output)
        elif name == "Loop" and size > 2:
            body = block.append(ir.Node("prim::Loop", [flag, flag])).add_block()
            body.add_input(flag.type)
            random_block(choices, body, tensors, flag, 2)
            body.outputs = [flag]
        elif name.islower():
            inputs = [operand() for _ in range(2 if name.startswith("m") else 1)]
            tensors.append(block.append(ir.Node(f"aten::{name}", inputs, [TENSOR])).output)
    return operand()


def random_call(seed):
    choices = random.Random(seed)

    def tensor():
        x = torch.ones(
            choices.choice([(2, 2)] * 5 + [(1, 2)]), dtype=choices.choice([torch.float32] * 5 + [torch.float64])
        )
        return (x.t() if choices.random() < 0.2 else x).requires_grad_(choices.random() < 0.15) * 1

    a = tensor()
    return a, a if choices.random() < 0.3 else tensor(), choices.random() < 0.5


def accepts(graph, seed, observed=None):
    try:
        evaluate(graph, dict(zip(graph.inputs, random_call(seed), strict=True)), observed)
    except (Refused, RuntimeError):
        return False
    return True


def test_the_same_calls_are_accepted_afterwards():
    verdicts, removed = [], 0
    for seed in range(150):
        choices, graph, observed = random.Random(seed), ir.parse("graph(%a, %b, %flag : bool):\nreturn ()"), {}
        graph.outputs = [random_block(choices, graph, graph.inputs[:2], graph.inputs[2], 6)]
        for call in range(seed, seed + 3):
            accepts(graph, call, observed)
        for guard, type in observed.items():
            guard.output.type = choices.choice([type, type, TensorType(type.dtype, type.shape), TensorType(type.dtype)])
        before, text = [accepts(graph, call) for call in range(seed, seed + 20)], str(graph)
        eliminate_guards(graph)
        assert [accepts(graph, call) for call in range(seed, seed + 20)] == before, text
        verdicts += before
        removed += text.count("Guard") - str(graph).count("Guard")
    assert min(verdicts.count(True), verdicts.count(False), removed) > 200
