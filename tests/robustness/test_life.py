"""A model inside a process that lives long, has threads, forks and is interrupted."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.scripted import saved
from support.small_models import from_text, random, run_python

import fuseline
from fuseline import system
from fuseline.runtime.model import session_of
from fuseline.runtime.store.cache import finish_writing

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

START = """
    import os, signal, sys, threading, time
    import numpy as np
    import fuseline
    from support.small_models import Dense
    reference, model = Dense(256), fuseline.load(sys.argv[1], threads=2)
    reference.check(model, 256)
"""


def test_outputs_outlive_later_calls_and_the_model(dense):
    reference = dense()
    model, calls = fuseline.load(reference.data), [(random(n, 16, seed=k),) * 2 for k, n in enumerate((5, 5, 900, 5))]
    outputs = [model(*inputs) for inputs in calls]
    del model
    gc.collect()
    reference.check(fuseline.load(reference.data))
    for inputs, output in zip(calls, outputs, strict=True):
        np.testing.assert_allclose(output, reference.expected(*inputs), atol=1e-5)


@pytest.mark.parametrize("node", ["Relu(x)", "Identity(x)", "ScatterND(x, i, row)"])
def test_inputs_are_neither_written_nor_returned(node):
    proto = from_text(f"g (float[4, 3] x) => (float[4, 3] y) {{ y = {node} }}", i=[[1]], row=random(1, 3))
    x = random(4, 3)
    assert not np.shares_memory(fuseline.load(proto.SerializeToString())(x), x)
    np.testing.assert_array_equal(x, random(4, 3))


def test_eight_threads_share_a_model(dense):
    reference = dense(128)
    model = fuseline.load(reference.data, threads=2)
    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(lambda call: reference.check(model, 64 + call % 3), range(200))) <= 8


def test_many_shapes_take_few_compilations(dense):
    reference = dense()
    model = fuseline.load(reference.data)
    assert max(reference.check(model, rows) for rows in range(300, 0, -1)) <= 3


def test_a_dropped_model_frees_its_code_and_weights(dense):
    reference, freed = dense(), []
    model = fuseline.load(reference.data)
    session_of(model).on_version = lambda tracer, arrays, version: freed.append(weakref.ref(version.entry))
    reference.check(model)
    freed.append(weakref.ref(session_of(model).weights))
    del model
    finish_writing()
    gc.collect()
    assert [alive() for alive in freed] == [None, None]


def test_the_floating_point_mode_is_left_alone(dense):
    a, b = np.float32([1e-40, 1e-30, 1, -1]), np.float32([1, 1e10, 3, 3])
    before, reference = (a / b).tobytes(), dense(256)
    reference.check(fuseline.load(reference.data, threads=2), 256)
    assert (a / b).tobytes() == before


@posix_only
def test_forking_resting_and_exiting_with_a_model_alive(dense, tmp_path):
    code = """
    for calls in True, False:
        if not (child := os.fork()):
            signal.alarm(60)
            if calls:
                reference.check(model, 300)
            del model
            import gc; gc.collect()
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
    reference.check(model, 256)
    def used():
        start = time.process_time()
        time.sleep(0.2)
        return time.process_time() - start
    assert any(used() < 0.02 for _ in range(100)), "the workers never go to sleep"
    print("done")
    """
    assert run_python(START + code, dense(256).write(tmp_path / "model")) == "done"


def cosines(n, x):
    for _ in range(int(n)):
        x = torch.cos(x)
    return x


@posix_only
@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_a_long_loop_can_be_interrupted(format, tmp_path):
    text = """g (int64 n, float[8] x) => (float[8] y) {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[8] v) => (bool d, float[8] w) {
            d = Identity(c) w = Cos(v)
        }>
    }"""
    data = from_text(text, go=True).SerializeToString() if format == "onnx" else saved(cosines)
    (tmp_path / "model").write_bytes(data)
    code = """
        import signal, sys
        import numpy as np
        import fuseline
        model, x = fuseline.load(sys.argv[1]), np.zeros(8, "float32")
        for count in range(100, 105):
            model(np.array(count), x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            model(np.array(10**14), x)
        except KeyboardInterrupt:
            print(model(np.array(1), x)[0])
    """
    assert run_python(code, tmp_path / "model") == "1.0"


def test_threads_follow_the_quota(tmp_path, monkeypatch):
    (tmp_path / "pod" / "box").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/pod/box\n")
    (tmp_path / "pod" / "box" / "cpu.max").write_text("max 100000\n")
    (tmp_path / "pod" / "cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "membership")
    assert (system.cpu_quota(), system.usable_cores()) == (0.5, 1)
    (group := tmp_path / "cpu" / "job").mkdir(parents=True)
    (tmp_path / "membership").write_text("3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/\n")
    (group / "cpu.cfs_quota_us").write_text("25000\n")
    (group / "cpu.cfs_period_us").write_text("100000\n")
    assert system.cpu_quota() == 0.25


@pytest.mark.slow
def test_a_chain_of_ten_thousand_nodes():
    x, step, lines = random(2, 8), random(8, seed=1), []
    expected = x
    for place in range(5000):
        lines.append(f"a{place} = Add(t{place}, step) t{place + 1} = Tanh(a{place})")
        expected = np.tanh(expected + step)
    proto = from_text(f"g (float[2, 8] t0) => (float[2, 8] t5000) {{ {' '.join(lines)} }}", step=step)
    np.testing.assert_allclose(fuseline.load(proto.SerializeToString())(x), expected, atol=1e-3)
