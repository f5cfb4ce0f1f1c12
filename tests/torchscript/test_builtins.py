"""TorchScript's operators on numbers, strings and containers, against each schema that PyTorch registers."""

import copy
import itertools
import math
import pickle
import random as drawing
from typing import Any

import pytest
import torch
from support.scripted import assert_same, check, random, saved

import fuseline
from fuseline.ir import registry
from fuseline.runtime.host.shortcuts import SHORTCUTS

SAMPLES = {
    "int": [0, 1, -1, 2, -3, 7],
    "float": [0.0, 1.5, -2.5, 0.5, 3.0],
    "bool": [True, False],
    "str": ["a", " ", "Hello World", " a,b  c\r", "a\tb\nc\r\nd\n", "12", "-7", "aXaXa", "it's 1st", "AB_1", "Éé"],
}
# These act on something else, take codes that are not any int, or are only for PyTorch's own compiler.
OTHERS = (
    "warn manual_seed _print RaiseException device set_grad_enabled get_autocast_dtype AddStatValue save hash Size "
    "promote_types can_cast ReductionSizes _infer_size broadcast_shapes sum extend"
)
# The arguments for which PyTorch crashes, never ends, or depends on what C++ leaves undefined.
UNDEFINED = {
    **dict.fromkeys(("remainder", "divmod", "__round_to_zero_floordiv"), lambda a, b: b == 0),
    **dict.fromkeys(("__lshift__", "__rshift__"), lambda a, b: b < 0),
    **dict.fromkeys(("startswith", "endswith"), lambda text, part, start, end: 0 <= end <= start % len(text)),
    "center": lambda text, width, fill: width < 0 or len(fill) != 1,
    "expandtabs": lambda text, size: size <= 0,
}


def samples(type):
    generic, _, inner = type.removesuffix("]").partition("[")
    if not inner:
        return SAMPLES.get("int" if type == "t" else type)
    members, draw = samples(inner.partition(",")[0] if generic == "Dict" else inner), drawing.Random(0)
    if members is None or generic not in ("Optional", "List", "Dict"):
        return None
    if generic == "Dict":
        return [{}, dict(zip(members, [5, 6, 7], strict=False))]
    return [None, *members] if generic == "Optional" else [draw.choices(members, k=n) for n in (0, 1, 3, 5)]


def schemas():
    for schema in torch._C._jit_get_all_schemas():
        domain, name = schema.name.split("::")
        choices = [samples(str(argument.type)) for argument in schema.arguments]
        is_plain = "..." not in str(schema) and not any("Tensor" in str(result.type) for result in schema.returns)
        is_wanted = domain in ("aten", "prim") and name not in OTHERS.split() and "cufft" not in name
        if is_wanted and is_plain and choices and all(choices):
            yield schema, getattr(getattr(getattr(torch.ops, domain), name), schema.overload_name or "default"), choices


def is_same(ours, theirs):
    if isinstance(theirs, (list, tuple)):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    if type(ours) is not type(theirs):
        return False
    return repr(ours) == repr(theirs) or (isinstance(ours, (float, complex)) and abs(ours - theirs) < 1e-9)


@pytest.mark.filterwarnings("ignore")
def test_every_schema_and_its_shortcut():
    wrong, compared = [], 0
    for schema, oracle, choices in schemas():
        draw, is_undefined = drawing.Random(0), UNDEFINED.get(schema.name.partition("::")[2], lambda *args: False)
        for args in ([draw.choice(options) for options in choices] for _ in range(25)):
            try:
                expected = None if is_undefined(*args) else [oracle(*copy.deepcopy(args))]
            except (RuntimeError, ValueError, IndexError):
                continue
            overload = registry.find(schema.name).host_overload(args)
            functions = [lambda *args, found=overload: found.function(*[None] * found.takes_methods, *args)]
            functions += filter(None, [SHORTCUTS.get((schema.name, *map(type, args)))])
            for function in functions if expected else ():
                compared += 1
                if not is_same(result := function(*copy.deepcopy(args)), expected[0]):
                    wrong.append(f"{schema.name}{args} gives {result!r}, not {expected[0]!r}")
    assert not wrong and compared > 5000


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "div", "pow", "log"])
def test_shortcuts_wrap_and_overflow_as_the_definitions_do(name):
    extremes = {int: [2**63 - 1, -(2**63), -1, 3], float: [0.0, -1.5, 1e300, math.inf, math.nan]}
    for (kind, *types), shortcut in SHORTCUTS.items():
        is_wanted = kind == f"aten::{name}" and set(types) <= extremes.keys()
        for args in itertools.product(*map(extremes.get, types)) if is_wanted else ():
            expected = registry.find(kind).host_overload(args).function(*args)
            assert shortcut(*args) == pytest.approx(expected, rel=1e-15, nan_ok=True), args


def test_percent_formats():
    def function(x, n: int):
        several = "%d by %i, %s %s %f %E %c%c 100%%" % (x.size(0), 2.7, [n], None, n / 3, n * 1e9, 65, "x")  # noqa: UP031
        return several, "%s" % (n * 1.0), "%s" % ((n, 2),), str(complex(n, -1.5))  # noqa: UP031

    check(function, (random(2), 3), (random(3), 4))

    def too_few(x):
        return "%d by %d" % x.size(0)  # noqa: UP031

    with pytest.raises(fuseline.FuselineError, match="takes 2 values, but was given 1"):
        fuseline.load(saved(too_few))(random(2))


def test_strings_are_bytes_of_utf8():
    def function(x, text: str):
        parts = [c for c in text]  # noqa: C416
        return (text + "é€").lower(), len(parts), "".join(parts), text.find("a"), "É" in text, text.strip()

    check(function, *[(random(1), text) for text in ("Éa", "naïve\r", "a", "日本a", "ÀÉ", "ß ")])


class Rank:
    def __init__(self, value: int):
        self.value = value

    def __lt__(self, other: "Rank") -> bool:
        return self.value < other.value


def test_sorting_objects_tuples_and_tensors():
    def function(x, n: int):
        ranks = [Rank(n), Rank(1), Rank(9)]
        pairs = sorted([(ranks[0], 0), (ranks[1], 1), (ranks[2], 2)])
        ranks.sort(reverse=True)
        elements = sorted([x[0], x[1], x[2]])
        return (
            [r.value for r in ranks],
            [p[1] for p in pairs],
            elements,
            elements.index(x[1]),
            sorted([(n, "b"), (2, "a")]),
        )

    check(function, *[(random(3, seed=n), n) for n in (3, 0, 12, 5)])


def test_identity_hashes_and_conversions():
    def function(x, text: str):
        a, b = Rank(1), Rank(1)
        empty: list[int] = []
        floats: list[float] = []
        facts = id(a) == id(b), id(a) == id(a), hash(text) == hash(text + ""), hash(7), sum(floats)
        return facts, complex(x[0, 0], 1.0), torch.tensor(empty), torch.einsum(x, [0, 1], [1])

    check(function, (random(2, 3), "a"))


def test_lists_of_any_length_become_tensors_without_compiling():
    def function(x, values: list[float]):
        return (
            torch.tensor(values),
            torch.tensor(values, dtype=torch.bfloat16),
            torch.tensor([values], dtype=torch.long),
        )

    model = check(function, *[(random(1), random(n).mul(9).tolist()) for n in range(1, 12)])
    assert model.stats.compilations <= 2
    assert_same(model(random(1), [])[0], torch.tensor([]))


def kind_of_list(items: list[int] | list[str]) -> int:
    if torch.jit.isinstance(items, list[int]):
        return 1
    return len(items) + 2


def kind_of_names(x, count: int):
    return x * kind_of_list(["a" for _ in range(count)])


def is_of_strings(x: Any) -> bool:
    return torch.jit.isinstance(x, list[str])


def kind_of_member(x, count: int):
    numbers: list[int] = [2 * n for n in range(count)]
    members: list[Any] = [numbers, count]
    return x * int(is_of_strings(members[0]))


def test_an_empty_list_has_the_type_that_it_was_declared_with():
    def function(x, count: int):
        numbers: list[int] = []
        either: list[int] | int = numbers
        if count > 0:
            either = count
        return x * torch.tensor([torch.jit.isinstance(either, list[str]), torch.jit.isinstance(either, list[int])])

    script, x = torch.jit.script(function), random(2)
    for model in (loaded := fuseline.load(script.save_to_buffer())), pickle.loads(pickle.dumps(loaded)):
        for count in 0, 1:
            assert_same(model(x, count), script(x, count))


def test_an_empty_list_of_no_known_type_is_refused():
    model, x = fuseline.load(saved(kind_of_member)), random(2)
    assert_same(model(x, 1), x * 0)
    with pytest.raises(fuseline.FuselineError, match="empty container"):
        model(x, 0)


def test_an_empty_list_that_could_be_of_two_types_is_refused():
    model, x = fuseline.load(saved(kind_of_names)), random(2)
    assert_same(model(x, 1), kind_of_names(x, 1))
    with pytest.raises(fuseline.FuselineError, match="empty container"):
        model(x, 0)
