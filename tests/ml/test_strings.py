"""Operators on strings and maps, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.onnx_models import floats, node
from support.tabular import ML, check, check_node, load, model_of, one_node, texts

from fuseline.errors import FuselineError, InputError

GRID = texts(["a", "bc", ""], ["é", "a", "d e"])
SENTENCES = texts("The  café, the ΟΔΟΣ!", "", " a\tb c ", "abab İ ß")


def ints(*items):
    return np.array(items, np.int64)


@pytest.mark.parametrize(
    ("name", "arrays", "attrs"),
    [
        ("Identity", [GRID], {}),
        ("Reshape", [GRID, ints(0, 1, -1)], {}),
        ("Flatten", [GRID], {"axis": -2}),
        ("Squeeze", [GRID[None]], {}),
        ("Unsqueeze", [GRID, ints(-1, 0)], {}),
        ("Transpose", [GRID], {}),
        ("Concat", [GRID, GRID[:, :1]], {"axis": -1}),
        ("Split", [GRID, ints(1, 2)], {"axis": 1, "outputs": 2}),
        ("Split", [GRID], {"axis": 1, "outputs": 2, "num_outputs": 2}),
        ("Slice", [GRID, ints(-1), ints(-9), ints(1), ints(-2)], {}),
        ("Slice", [GRID, ints(1), ints(9)], {}),
        ("Gather", [GRID, ints(-1, 0)], {"axis": 1}),
        ("Gather", [GRID[0], np.array(1)], {}),
        ("GatherElements", [GRID, ints([2, 0])], {"axis": 1}),
        ("GatherND", [GRID, ints([2], [0])], {"batch_dims": 1}),
        ("Expand", [GRID[:, :1], ints(2, 1, 2)], {}),
        ("Tile", [GRID, ints(2, 1)], {}),
        ("Compress", [GRID, np.array([True, False, True])], {"axis": 1}),
        ("Where", [GRID == "a", GRID[:1], GRID], {}),
        ("Equal", [GRID, GRID[0]], {}),
        ("Shape", [GRID], {"start": 1}),
        ("Size", [GRID], {}),
        ("Cast", [np.array([1, 0.1, 1e10, np.nan, -np.inf, 1e-5, 123456.789], np.float32)], {"to": TensorProto.STRING}),
        ("Cast", [ints(-3, 2**40)], {"to": TensorProto.STRING}),
        ("Cast", [np.array([True, False])], {"to": TensorProto.STRING}),
        ("Cast", [texts("1e3", "NaN", "-INF", " 2.5x")], {"to": TensorProto.FLOAT}),
        ("Cast", [texts("1.5", "-3", "300")], {"to": TensorProto.UINT8}),
        ("Cast", [texts("0", "2")], {"to": TensorProto.BOOL}),
        ("CastLike", [ints(3), GRID], {}),
        ("StringConcat", [GRID, GRID[:, :1]], {}),
        ("RegexFullMatch", [GRID], {"pattern": r"\pL|[[:alpha:]]\s\w"}),
        ("StringSplit", [SENTENCES], {"outputs": 2}),
        ("StringSplit", [SENTENCES], {"outputs": 2, "maxsplit": 1}),
        ("StringSplit", [SENTENCES], {"outputs": 2, "delimiter": " ", "maxsplit": 2}),
        ("StringNormalizer", [SENTENCES], {"locale": "C", "case_change_action": "LOWER"}),
        ("StringNormalizer", [SENTENCES], {"locale": "C", "case_change_action": "UPPER", "stopwords": [""]}),
        ("StringNormalizer", [texts("The", "the")], {"locale": "C", "stopwords": ["THE"]}),
        ("StringNormalizer", [texts("The", "the")], {"locale": "C", "stopwords": ["the"], "is_case_sensitive": 1}),
    ],
)
def test_standard_operator(name, arrays, attrs):
    assert check_node(name, *arrays, domain="", **attrs).stats.compilations == 0


def test_case_changes_a_character_at_a_time_in_a_locale_that_need_not_be_installed():
    """These are the results of glibc's towlower and towupper."""
    x = texts("ΟΔΟΣ İ ß É")
    for action, expected in ("LOWER", "οδοσ i ß é"), ("UPPER", "ΟΔΟΣ İ ß É"):
        assert load(one_node("StringNormalizer", [x], domain="", case_change_action=action))(x).tolist() == [expected]


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "attrs",
    [
        {"tokenexp": r"[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": r"a|ab|\p{Greek}+", "mincharnum": 2},
        {"tokenexp": "."},
        {"tokenexp": "z"},
        {"separators": [""]},
        {"separators": [" ", r"[,!]|ba"], "mincharnum": 2},
    ],
)
def test_tokenizer(attrs, mark):
    attrs = {"mark": mark, "pad_value": "#", "mincharnum": 1} | attrs
    for x in SENTENCES, SENTENCES.reshape(2, 2):
        check_node("Tokenizer", x, domain="com.microsoft", **attrs)


@pytest.mark.parametrize(
    ("name", "arrays", "attrs"),
    [
        ("ArrayFeatureExtractor", [GRID, ints(2, 0)], {}),
        ("ArrayFeatureExtractor", [GRID[0], ints([1], [1])], {}),
        ("CategoryMapper", [GRID], {"cats_strings": ["a", "é", "a"], "cats_int64s": [3, 4, 5], "default_int64": 9}),
        ("CategoryMapper", [ints(3, 1)], {"cats_strings": ["a", "b"], "cats_int64s": [3, 3]}),
        ("LabelEncoder", [GRID], {"classes_strings": ["bc", "a"], "ml": 1}),
        ("LabelEncoder", [ints(1, 2)], {"classes_strings": ["bc", "a"], "default_string": "?", "ml": 1}),
        ("LabelEncoder", [GRID], {"keys_strings": ["a", "a", ""], "values_floats": [1.0, 2.0, 3.0]}),
        ("LabelEncoder", [GRID], {"keys_strings": ["a"], "values_strings": ["b"]}),
        ("LabelEncoder", [np.float32([np.nan, 1, 2])], {"keys_floats": [1.0, np.nan], "values_strings": ["a", "b"]}),
        (
            "LabelEncoder",
            [GRID],
            {"keys_tensor": texts("a"), "values_tensor": np.int16([4]), "default_tensor": np.int16([7])},
        ),
        ("ZipMap", [floats(4, 3)], {"classlabels_strings": ["b", "é", "a"]}),
        ("ZipMap", [floats(20, 3)], {"classlabels_int64s": [3, 1, 3]}),
        ("ZipMap", [floats(2)], {"classlabels_int64s": [7, -4]}),
        ("ZipMap", [floats(0, 2)], {"classlabels_int64s": [0, 1]}),
    ],
)
def test_lookup(name, arrays, attrs):
    check_node(name, *arrays, **attrs)


@pytest.mark.parametrize(("positive", "seed"), [(0, -5), (1, 7)])
@pytest.mark.parametrize("x", [np.append(GRID, SENTENCES), floats(2, 9), ints(0, -1, 2**40 + 3)])
def test_murmur_hash(x, positive, seed):
    check_node("MurmurHash3", x, domain="com.microsoft", positive=positive, seed=seed)


def of_a_map(name, key, value, **attrs):
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, None))
    return model_of([node(name, ["x"], ["y"], domain=ML, **attrs)], [helper.make_value_info("x", kind)], ["y"])


@pytest.mark.parametrize(
    ("name", "given", "attrs"),
    [
        ("DictVectorizer", {"b": 2.5, "z": 1.0}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", {5: 2.0}, {"int64_vocabulary": [5, 4, 5]}),
        ("CastMap", {5: 2.5, 1: -1.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", {5: 2.5, 1: -1.5}, {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 3}),
        ("CastMap", {2: 2.5, 0: 1.0}, {"map_form": "SPARSE", "max_map": 4}),
    ],
)
def test_map_as_input(name, given, attrs):
    codes = {str: TensorProto.STRING, int: TensorProto.INT64, float: TensorProto.FLOAT}
    model = check(of_a_map(name, *(codes[type(x)] for x in next(iter(given.items()))), **attrs), [given])
    for wrong in [given, given], {1.5: 1}, floats(2):
        with pytest.raises(InputError, match="input 'x' must be one dictionary from"):
            model(wrong)


def test_maps_of_strings():
    """onnxruntime's Python interface takes none."""
    kinds = TensorProto.INT64, TensorProto.STRING
    assert load(of_a_map("DictVectorizer", *kinds, int64_vocabulary=[4, 5]))({5: "x"}).tolist() == [["", "x"]]
    assert load(of_a_map("CastMap", *kinds))({2: "2.5", 0: "1"}).tolist() == [[1, 2.5]]


def test_what_counts_as_a_string():
    model = one_node("Identity", [GRID[0]], domain="")
    loaded = check(model, [np.array(["a", "bé"])], [texts("a", None, np.nan)])
    assert loaded([b"a", "b"]).tolist() == ["a", "b"]
    for wrong in floats(2), texts("a", 1):
        with pytest.raises(InputError, match="must be an array of strings"):
            loaded(wrong)


@pytest.mark.parametrize(
    ("name", "arrays", "attrs", "message"),
    [
        ("Cast", [texts("x")], {"to": TensorProto.FLOAT}, "'x' is not a number"),
        ("Gather", [GRID, ints(2)], {}, "index 2 is out of bounds"),
        ("RegexFullMatch", [GRID], {"pattern": "a(?=b)"}, "not a pattern in RE2's syntax"),
        ("StringNormalizer", [GRID], {}, "must be a vector or one row"),
        ("StringConcat", [floats(2), floats(2)], {}, "must be strings, not float32"),
    ],
)
def test_errors_name_the_operator(name, arrays, attrs, message):
    with pytest.raises(FuselineError, match=f"{name}.*{message}"):
        load(one_node(name, arrays, domain="", **attrs))(*arrays)
