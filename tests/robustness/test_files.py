"""Files that are not whole models are refused by name."""

import io
import random

import onnx
import pytest
import torch
from support.scripted import edited, saved
from support.small_models import Dense

import fuseline


def state_dict():
    file = io.BytesIO()
    torch.save({"weight": torch.ones(2)}, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>\n<html><body>Not Found</body></html>", "HTML"),
        (b'<?xml version="1.0"?><Error><Code>NoSuchKey</Code></Error>', "XML"),
        (b"\x89FSL\n\x1a\n" + bytes(64), "copied as text"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "LFS"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (state_dict(), "state_dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file(data, cause, tmp_path):
    (tmp_path / "model").write_bytes(data)
    with pytest.raises(fuseline.FuselineError, match=cause):
        fuseline.load(tmp_path / "model")


def test_a_truncated_file(dense):
    data = dense().data
    for size in 1, 2, 40, len(data) // 2, len(data) - 20, len(data) - 1:
        with pytest.raises(fuseline.FuselineError, match=r"truncated|cut short"):
            fuseline.load(data[:size])


def test_a_mutated_archive_gives_a_model_or_a_refusal(monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "0")
    archive, draw, refusals = saved(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())), random.Random(0), 0

    def mutated(data):
        start, source = draw.randrange(len(data)), draw.randrange(len(data))
        inserted = draw.choice([draw.randbytes(1), data[source : source + draw.randrange(12)]])
        return data[:start] + inserted + data[start + draw.randrange(12) :]

    def change(name, data):
        return mutated(data) if name.endswith((".py", ".pkl")) and draw.random() < 0.2 else data

    for attempt in range(300):
        try:
            fuseline.load(edited(archive, change) if attempt % 3 else mutated(archive))
        except fuseline.FuselineError:
            refusals += 1
    assert 0 < refusals < 300


@pytest.mark.parametrize(("name", "cause"), [("ghost", "ghost"), ("y", "cycle")])
def test_a_graph_that_cannot_be_ordered(name, cause):
    proto = Dense().proto
    proto.graph.node[1].input[0] = name
    with pytest.raises(fuseline.FuselineError, match=cause):
        fuseline.load(proto.SerializeToString())


def with_external_data(model, path, location):
    proto = onnx.load_from_string(model.data)
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
    proto.graph.initializer[0].ClearField("raw_data")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def test_external_data_that_is_missing_short_or_outside(tmp_path):
    model, path = Dense(), tmp_path / "model" / "m.onnx"
    (tmp_path / "w.bin").write_bytes(model.weight.tobytes())
    for location, cause in ("w.bin", "missing"), ("../w.bin", "outside"), (str(tmp_path / "w.bin"), "outside"):
        with pytest.raises(fuseline.FuselineError, match=cause):
            fuseline.load(with_external_data(model, path, location))
    path.with_name("w.bin").write_bytes(model.weight.tobytes()[:100])
    with pytest.raises(fuseline.FuselineError, match=r"w\.bin.*truncated"):
        fuseline.load(with_external_data(model, path, "w.bin"))


def test_links_and_names_beyond_ascii(tmp_path):
    model, folder = Dense(), tmp_path / "modèles 模型"
    folder.mkdir()
    (tmp_path / "blob").write_bytes(model.weight.tobytes())
    (folder / "poids é.bin").symlink_to("../blob")
    (folder / "größe.onnx").symlink_to(with_external_data(model, tmp_path / "graph", "poids é.bin"))
    model.check(fuseline.load(folder / "größe.onnx"))
