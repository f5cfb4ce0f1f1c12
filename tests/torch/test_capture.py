"""`fuseline.compile`, and `.pt2` files."""

import io
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.scripted import assert_same, random
from torch import nn

import fuseline


class Scores(NamedTuple):
    values: torch.Tensor
    places: torch.Tensor


torch.utils._pytree._register_namedtuple(Scores, serialized_type_name="tests.Scores")


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.offset = nn.Linear(3, 4), random(4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, extra, gain=2, *, mask=None):
        self.calls += 1
        with torch.no_grad():
            y = self.linear(x) * gain + self.offset + extra["bias"][0] + self.calls
        y = y if mask is None else y.masked_fill(mask, float("-inf"))
        return {"best": Scores(*y.max(1)), "parts": list(y.reshape(x.shape[0] * 2, 2).split(1, 1)), "none": None}


def structured_call(batch):
    return (random(batch, 3), {"bias": [random(4)]}, 2), {"mask": torch.tensor([True, False, False, True])}


def test_structure_and_state_survive_new_captures():
    ours, theirs = Structured(), Structured()
    theirs.load_state_dict(ours.state_dict())
    model = fuseline.compile(ours, structured_call(2)[0], strict=True)
    for batch in (2, 3, 2):
        args, named = structured_call(batch)
        assert_same(model(*args, **named), theirs(*args, **named))
        assert_same(model(args[0], gain=3, extra=args[1]), theirs(args[0], args[1], 3))
    assert ours.calls == 0


def test_weights_are_taken_as_they_were():
    net = nn.Linear(3, 2)
    model, expected = fuseline.compile(net, random(2, 3)), net(random(5, 3))
    net.weight.data.zero_()
    assert_same(model(random(5, 3)), expected)
    assert isinstance(model(random(5, 3).numpy()), np.ndarray)


def test_a_branch_on_a_size_is_captured_again():
    def function(x):
        return x * 2 if x.shape[0] > 5 else x - x.shape[0]

    model = fuseline.compile(function, (random(2),))
    for size in (2, 3, 4, 8, 9, 5, 1, 12, 0, 20):
        assert_same(model(random(size)), function(random(size)))
    assert model.stats.compilations <= 5


def test_one_tensor_passed_twice_as_the_example():
    x = random(3)
    assert_same(fuseline.compile(lambda a, b: a - b, (x, x))(x, x * 3), -2 * x)


def test_with_no_tensor_among_its_inputs_it_gives_tensors():
    assert_same(fuseline.compile(lambda n: torch.arange(n), (3,))(4), torch.arange(4))


def test_a_branch_on_data_is_refused_with_advice():
    with pytest.raises(fuseline.FuselineError, match=r"torch\.cond"):
        fuseline.compile(lambda x: x if x.sum() > 0 else -x, (random(2),))


def loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return fuseline.load(file.getvalue(), strict=True)


@pytest.mark.parametrize("is_functional", [False, True])
def test_a_pt2_file_keeps_structure_state_and_dynamic_sizes(is_functional):
    net, (args, named) = Structured(), structured_call(2)
    sizes = ({0: torch.export.Dim("batch", max=6)}, {"bias": [None]}, None, None)
    program = torch.export.export(net, args, named, dynamic_shapes=sizes)
    model = loaded(program.run_decompositions() if is_functional else program)
    for batch in (2, 5, 3):
        args, named = structured_call(batch)
        assert_same(model(*args, **named), net(*args, **named))
    assert model.stats.compilations == 1
    with pytest.raises(fuseline.FuselineError, match="axis 0 of 'x' is at most 6"):
        model(*structured_call(7)[0], **named)
    with pytest.raises(fuseline.FuselineError, match="'gain' is 2"):
        model(*args[:2], 3, **named)


def test_a_pt2_file_refuses_a_call_that_breaks_its_guards():
    class Halves(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 != 0 else x

    model = loaded(torch.export.export(Halves(), (random(4),), dynamic_shapes=({0: torch.export.Dim.AUTO},)))
    assert_same(model(random(5)), random(5) + 1)
    with pytest.raises(fuseline.FuselineError, match="was exported for calls in which"):
        model(random(6))


def test_cond_and_while_loop():
    class Steered(nn.Module):
        def forward(self, x):
            y = torch.cond(x.sum() > 0, lambda a: a + 1, lambda a: a * 3, (x,))
            return torch._higher_order_ops.while_loop(lambda a: a.abs().sum() < 50, lambda a: (a * 2,), (y,))[0]

    model = loaded(torch.export.export(Steered(), (torch.ones(2),)))
    assert model(torch.ones(2)).tolist() == [32, 32] and model(-torch.ones(2)).tolist() == [-48, -48]
    assert model.stats.compilations == 1


def test_a_change_of_shape_reaches_the_caller_or_is_refused():
    model, x = fuseline.compile(lambda a: a.t_() * 2, random(2, 3)), random(2, 3)
    assert_same((model(x), x), (random(2, 3).t() * 2, random(2, 3).t()))
    with pytest.raises(fuseline.FuselineError, match="changes an argument's rank in place"):
        fuseline.compile(lambda a: a.unsqueeze_(0) * 2, random(2, 3))


def test_many_values_of_a_constant_give_one_warning(monkeypatch):
    monkeypatch.setattr("fuseline.integrations.capture._FORMS_BEFORE_WARNING", 2)
    model = fuseline.compile(lambda x, n: x * n, (random(2), 0))
    with pytest.warns(UserWarning, match="pass a number that keeps changing as a tensor") as caught:
        for n in range(4):
            assert_same(model(random(2), n), random(2) * n)
    assert len([warning for warning in caught if "costs a capture" in str(warning.message)]) == 1


def test_a_negative_view_is_read_but_a_write_to_it_is_refused():
    view = torch.tensor([1j, 2j]).conj().imag
    assert_same(fuseline.compile(lambda x: x * 2, (torch.ones(2),))(view), view * 2)
    with pytest.raises(fuseline.FuselineError, match="writes to an input"):
        fuseline.compile(lambda x: x.add_(1) * 2, (torch.ones(2),))(view)
