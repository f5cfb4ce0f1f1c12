"""Sharing the reading and packing of weights among threads."""

import os
import threading

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.seeded import normal
from support.small_models import run_python

import fuseline
from fuseline.errors import FormatError
from fuseline.parallel import map_in_shares

MB = 1 << 20


def threads_used(sizes, threads):
    return map_in_shares(lambda: lambda _: threading.current_thread(), sizes, sizes, threads)


def test_each_thread_takes_consecutive_items_of_about_equal_size():
    def note(item):
        if item < 2:
            both_began.wait(30)
        return threading.current_thread()

    both_began = threading.Barrier(2)
    used = map_in_shares(lambda: note, range(4), [30 * MB, 10 * MB, 10 * MB, 10 * MB], 2)
    assert used[0] is threading.current_thread() is not used[1] is used[2] is used[3]
    assert not used[1].is_alive()


@pytest.mark.parametrize(("sizes", "threads"), [([MB] * 7, 8), ([50 * MB] * 4, 1), ([0, 0], 2)])
def test_little_work_or_one_thread_starts_none(sizes, threads):
    assert set(threads_used(sizes, threads)) == {threading.current_thread()}


def test_the_caller_does_all_where_no_thread_starts(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert map_in_shares(lambda: str, range(9), [9 * MB] * 9, 3) == list("012345678")


def test_the_first_error_reaches_the_caller():
    with pytest.raises(ValueError, match="'five'"):
        map_in_shares(lambda: int, ["1", "2", "3", "4", "five", "six"], [9 * MB] * 6, 3)


def save_layers(path, weights, **options):
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(len(weights))]
    x, y = (helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [3, 1030]) for n in (0, len(weights)))
    tensors = [numpy_helper.from_array(weight, f"w{n}") for n, weight in enumerate(weights)]
    onnx.save(helper.make_model(helper.make_graph(nodes, "layers", [x], [y], tensors)), path, **options)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_model_whose_weights_are_shared_out_is_right(tmp_path, is_external):
    weights, x = [normal(1030, 1030) / 32 for _ in range(5)], normal(3, 1030)
    save_layers(tmp_path / "m.onnx", weights, save_as_external_data=is_external, location="m.data")
    expected = np.linalg.multi_dot([x.astype(np.float64), *weights])
    np.testing.assert_allclose(fuseline.load(tmp_path / "m.onnx", threads=4)(x), expected, atol=1e-4)


def test_a_truncated_file_is_named_whichever_thread_finds_it(tmp_path):
    save_layers(tmp_path / "m.onnx", [normal(1030, 1030)] * 4, save_as_external_data=True, location="m.data")
    with (tmp_path / "m.data").open("r+b") as file:
        file.truncate(15 * MB)
    with pytest.raises(FormatError, match="truncated: tensor 'w3'"):
        fuseline.load(tmp_path / "m.onnx", threads=4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_another_threads_first_load(tmp_path):
    save_layers(tmp_path / "m.onnx", [normal(1030, 1030)])
    run_python(f"""
import os, signal, sys, threading, time
import fuseline
load = lambda: fuseline.load({str(tmp_path / "m.onnx")!r})
fuseline.load
threading.Thread(target=load).start()
while "google.protobuf" not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(60)
    load()
    os._exit(0)
assert os.wait()[1] == 0
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_collects_garbage_although_another_thread_had_paused_that():
    run_python("""
import gc, os, threading
from fuseline.collection import without_collection
paused, done = threading.Event(), threading.Event()
def pause():
    with without_collection():
        paused.set()
        done.wait()
threading.Thread(target=pause).start()
paused.wait()
if not os.fork():
    os._exit(not gc.isenabled())
done.set()
assert os.wait()[1] == 0
""")
