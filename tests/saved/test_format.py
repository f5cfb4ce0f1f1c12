"""The files beside this one are of format version 1. Every release must open them: never write them again."""

import contextlib
import io
import json
import pickle
import random
import struct
from pathlib import Path

import numpy as np
import pytest
from support.small_models import Dense

import fuseline
from fuseline.formats.fsl.container import Reader, Writer, checksum
from fuseline.runtime.loading import read_source
from fuseline.runtime.model import to_bytes

HERE = Path(__file__).parent
FIXTURES = sorted(HERE.glob("*.fsl"))
X = np.float32([[1, -2, 3], [-4, 5, 6]])


@pytest.fixture(autouse=True)
def _without_cache(cache_folder, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "0")


def test_a_graph_of_version_1():
    model = fuseline.load(HERE / "graph_v1.fsl")
    product = X @ np.arange(6, dtype="float32").reshape(3, 2)
    np.testing.assert_array_equal(model(X, np.array(True)), np.maximum(product, 0))
    np.testing.assert_array_equal(model(x=X, rectify=np.array(False)), -product)
    assert model.stats.compilations == 1  # The file holds another build's machine code.


def test_a_module_of_version_1():
    model = fuseline.load(HERE / "module_v1.fsl")
    result = model(X)
    assert result.calls == 2 and model.extra_files == {"note": b"kept"} and model.labels == {"low": [0.5, np.inf]}
    np.testing.assert_array_equal(result.total, 2 * X.sum(0) * [0, 1, 2])


def test_captures_of_version_1():
    model = fuseline.load(HERE / "captures_v1.fsl")
    np.testing.assert_array_equal(model(X, gain=3)["y"], X * 3)
    with pytest.raises(fuseline.FuselineError, match="fits none"):
        model(X.T, gain=3)


def test_onnx_operators_of_version_1():
    """A loop, a scan, a sequence, an input left out, a default, an old opset's attributes and a foreign domain."""
    model, gain = fuseline.load(HERE / "onnx_v1.fsl"), np.float32([1, 2, 3])
    for named in {}, {"gain": -gain}:
        doubled, sums, clipped, gated, pieces = model(X, **named)
        np.testing.assert_array_equal(doubled, X * 8)
        np.testing.assert_array_equal(sums, X.cumsum(0))
        np.testing.assert_array_equal(clipped, np.minimum(X * named.get("gain", gain), 2)[None])
        np.testing.assert_allclose(gated, X / (1 + np.exp(-2 * X)), rtol=1e-5)
        np.testing.assert_array_equal(pieces, [X, X * 8])


def test_an_exported_program_of_version_1():
    """Keyword arguments, a dtype, a dynamic size and a bfloat16 buffer."""
    model = fuseline.load(HERE / "program_v1.fsl")
    for x in X, np.tile(X, (2, 1)):
        expected = np.floor((x + 2 * np.float32([1, 2, 3])) / 4).reshape(-1).astype(np.int64)
        np.testing.assert_array_equal(model(x), expected, strict=True)


@pytest.mark.parametrize("suffix", ["fsl", "pickle"])
def test_what_release_3b230f2_stored(suffix):
    def restore(name):
        path = HERE / "3b230f2" / f"{name}.{suffix}"
        return fuseline.load(path) if suffix == "fsl" else pickle.loads(path.read_bytes())

    graph, module, captures = map(restore, ("graph", "module", "captures"))
    np.testing.assert_array_equal(graph(X), np.maximum(X @ np.arange(6).reshape(3, 2), 0))
    with pytest.raises(fuseline.FuselineError, match="bound of n=4"):
        graph(np.tile(X, (3, 1)))
    np.testing.assert_array_equal(module(X, gain=1.0), 3 * X.sum(0))  # It was saved after a call with a gain of 2.
    assert module.calls == 2
    doubled, sums = pickle.loads(pickle.dumps(captures))(X)
    assert (doubled.tolist(), sums.tolist()) == ((X * 2).tolist(), X.sum(1).tolist())


def test_a_later_version_is_named():
    data = FIXTURES[0].read_bytes()
    with pytest.raises(fuseline.FuselineError, match=r"format version 2.*Upgrade"):
        fuseline.load(data[:8] + struct.pack("<I", 2) + data[12:])


def test_the_checksum_is_fixed_and_sees_any_changed_bit():
    assert checksum(np.frombuffer(b"123456789", np.uint8)) == 0xCBF43926  # CRC-32's own check value.
    data, draw = (np.arange((1 << 20) + 5) % 251).astype(np.uint8), random.Random(0)
    assert checksum(data) == 0x62E2A7D3
    for at in *draw.sample(range(data.size), 50), data.size - 1:
        changed = data.copy()
        changed[at] ^= 1 << draw.randrange(8)
        assert checksum(changed) != checksum(data)


def test_damaged_bytes_give_a_refusal_or_the_right_answer():
    dense, draw, refusals = Dense(), random.Random(0), 0
    model = fuseline.load(dense.data)
    dense.check(model)
    whole = to_bytes(model)
    for _ in range(60):
        at = draw.randrange(draw.choice([32, len(whole), len(whole)]))
        tail = draw.choice([b"", whole[at + 1 :], draw.randbytes(1) + whole[at + 1 :], bytes(64) + whole[at + 64 :]])
        try:
            dense.check(fuseline.load(whole[:at] + tail))
        except fuseline.FuselineError:
            refusals += 1
    assert 0 < refusals < 60


def mutated(value, draw):
    if isinstance(value, (list, dict)) and value and draw.random() < 0.9:
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if draw.random() < 0.05:
            del value[key]
        else:
            value[key] = mutated(value[key], draw)
        return value
    return draw.choice([None, -1, 0, 3, 2**40, 2**70, 1.5, "", "object", [], {}, ["ref", draw.randrange(30)], [value]])


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.stem)
def test_wrong_structure_under_right_checksums_is_refused_or_read(fixture):
    whole, draw, read = fixture.read_bytes(), random.Random(0), 0
    reader = Reader.copying(io.BytesIO(whole), "the fixture")
    for attempt in range(250):
        file = io.BytesIO()
        writer, index = Writer(file), json.loads(json.dumps(reader.index))
        file.write(whole[file.tell() :])
        if attempt % 4:
            index["source"] = writer.add_json(mutated(reader.json(index["source"]), draw))
        writer.finish(index if attempt % 4 else mutated(index, draw))
        with contextlib.suppress(fuseline.FuselineError):
            read_source(file.getvalue())
            dir(fuseline.load(file.getvalue()))
            read += 1
    assert 0 < read < 250
