"""The thread pool: any number of threads, callers that come together, and forks.

A pool never shrinks, so each test that makes a large one has a process of its own.
"""

import os

import numpy as np
import pytest
from support import native
from support.onnx_models import run_oracle, session
from support.small_models import from_text, random, run_python

import fuseline
from fuseline import system
from fuseline import trace as t
from fuseline.codegen.frame import Frame
from fuseline.cpu.backend import CpuBackend
from fuseline.cpu.threads import THREADS, threads_paid_for
from fuseline.ir import dims
from fuseline.target import host_target

# A kernel that notes, for each unit, the thread that ran it. It holds each until `gate` opens.
PROBE = """
    import ctypes, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    from fuseline import system
    from fuseline.cpu.launch import pool_layout as at
    from fuseline.cpu.launch.pool import shared_pool
    system.usable_cores = lambda: CORES
    pool = shared_pool(THREADS)
    dispatch = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(pool.dispatch)

    class Job(threading.Thread):
        def __init__(self, units=64, threads=THREADS):
            super().__init__()
            self.job, self.gate, self.places, self.done = (units, threads), threading.Event(), set(), []
            self.kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self.work)
            self.start()
        def work(self, arguments, begin, end, scratch):
            self.places.add(scratch)
            self.gate.wait()
            self.done += range(begin, end)
        def run(self):
            dispatch(pool.address, ctypes.cast(self.kernel, ctypes.c_void_p).value, 0, *self.job, 0, 1)
        def reaches(self, threads):
            assert until(lambda: len(self.places) >= threads), self.places
            return self
        def finish(self):
            self.gate.set()
            self.join()
            assert sorted(self.done) == list(range(self.job[0]))
            return len(self.places)

    def until(condition):
        return any(condition() or time.sleep(0.005) for _ in range(6000))
"""


def probe(cores, threads, code):
    return run_python(f"\n    CORES, THREADS = {cores}, {threads}" + PROBE + code)


def test_callers_divide_the_workers_and_a_lone_one_gets_them_back():
    code = """
    first = Job().reaches(8)
    second = Job().reaches(1)  # No worker is free.
    print(first.finish())
    third = Job().reaches(4)
    print(second.finish())
    fourth = Job().reaches(4)
    print(third.finish(), fourth.finish())
    for _ in range(3):
        Job().finish()
    print(Job().reaches(8).finish(), Job(threads=3).reaches(3).finish(), Job(units=2).reaches(2).finish())
    """
    assert probe(8, 8, code).split() == ["8", "1", "4", "4", "8", "3", "2"]


@pytest.mark.parametrize(("cores", "threads"), [(2, 1), (8, 2)])
def test_a_worker_runs_only_on_a_core_that_the_callers_leave(cores, threads):
    code = f"""
    first = Job().reaches(2)
    second = Job().reaches(1)
    first.finish()
    print(Job().reaches({threads}).finish(), second.finish())
    """
    assert probe(cores, 2, code).split() == [str(threads), "1"]


def test_hardware_threads_of_one_core_count_once(tmp_path, monkeypatch):
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(system, "_CPUS", tmp_path)
    for allowed, cores in (range(8), 4), ({0, 1, 4}, 2), ({0, 1, 2, 3}, 4), ({8, 9, 10}, 3):
        monkeypatch.setattr(os, "sched_getaffinity", lambda process, allowed=allowed: allowed, raising=False)
        assert system.physical_cores() == cores


@pytest.fixture
def kernels(monkeypatch):
    """Each kernel that is generated."""
    made, finish = [], Frame.finish
    monkeypatch.setattr(Frame, "finish", lambda *arguments: made.append(finish(*arguments)) or made[-1])
    return made


def product_units(kernels, rows, depth, columns, compiled_for, runs_on):
    graph = native.trace(lambda x: [t.matmul(x, t.constant(random(depth, columns)))], [random(rows, depth)])
    native.compile_with(CpuBackend(host_target(), compiled_for), graph)
    return dims.substitute(kernels[-1].units, {THREADS: runs_on})


def test_code_for_two_threads_has_units_for_sixty_four(kernels):
    assert product_units(kernels, 1536, 256, 16, compiled_for=2, runs_on=2) < 16
    assert product_units(kernels, 1536, 256, 16, compiled_for=2, runs_on=64) >= 64


def test_the_depth_is_split_only_for_threads_that_would_idle(kernels):
    assert product_units(kernels, 1, 16384, 16, compiled_for=1, runs_on=1) == 1
    assert product_units(kernels, 1, 16384, 16, compiled_for=4, runs_on=4) == 4
    assert product_units(kernels, 1, 64, 16, compiled_for=4, runs_on=4) == 1
    wide = [product_units(kernels, 1, 4096, 512, threads, threads) for threads in (1, 4)]
    assert wide[0] == wide[1]


@pytest.mark.parametrize(("work", "threads"), [(8_001, 2), (12_000, 2), (50_000, 12), (10**9, 64)])
def test_a_kernel_gets_the_threads_that_its_work_pays_for(work, threads):
    assert [dims.substitute(threads_paid_for(work), {THREADS: limit}) for limit in (2, 64)] == [2, threads]


def mixed_model(batch):
    """A convolution, a product with many rows, two deep ones with few (one of them long), and loops between."""
    text = f"""g (float[{batch}, 32, 24, 24] x) => (float[{batch}, 40] y, float[{batch}, 576, 24] tokens) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, filters)
        r = Relu(c)
        rows = Reshape(r, as_rows)
        tokens = MatMul(rows, narrow)
        flat = Flatten(r)
        hidden = MatMul(flat, long)
        soft = Softmax(hidden)
        tiled = Tile(soft, repeats)
        y = Gemm(tiled, deep, bias)
    }}"""
    weights = {"filters": (64, 32, 3, 3), "narrow": (64, 24), "long": (36864, 20), "deep": (4000, 40), "bias": (40,)}
    weights = {name: random(*shape) / np.float32(shape[0] ** 0.5) for name, shape in weights.items()}
    weights["filters"] /= 8
    return from_text(text, as_rows=[0, 576, 64], repeats=[1, 200], **weights)


CALLERS = """
    import os, signal, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import fuseline
    path, threads, cases = sys.argv[1], int(sys.argv[2]), np.load(sys.argv[3])
    model, sizes = fuseline.load(path, threads=threads), [int(name[1:]) for name in cases if name[0] == "x"]
    inputs = {n: cases[f"x{n}"] for n in sizes}
    alone = {n: model(inputs[n]) for n in sizes}
    for n in sizes:
        for actual, name in zip(alone[n], "yt"):
            np.testing.assert_allclose(actual, cases[f"{name}{n}"], atol=1e-4)

    def check(call):
        n = sizes[call % len(sizes)]
        assert all(map(np.array_equal, model(inputs[n]), alone[n])), "the bits depend on the schedule"

    for callers in 2, 12:
        with ThreadPoolExecutor(callers) as pool:
            calls = [pool.submit(check, call) for call in range(24)]
            if hasattr(os, "fork") and not (child := os.fork()):  # While the others are in their kernels.
                signal.alarm(100)
                with ThreadPoolExecutor(3) as own:
                    list(own.map(check, range(4)))
                os._exit(0)
            [call.result() for call in calls]
        assert not hasattr(os, "fork") or os.waitpid(child, 0)[1] == 0
    print(model.stats.compilations)
"""


def write_cases(path, proto, sizes):
    oracle, cases = session(proto), {}
    for n in sizes:
        cases[f"x{n}"] = random(n, 32, 24, 24, seed=n)
        cases[f"y{n}"], cases[f"t{n}"] = run_oracle(oracle, [cases[f"x{n}"]])
    np.savez(path, **cases)
    return path


@pytest.mark.parametrize(("threads", "batch"), [(3, "n"), (16, 1), (64, "n")])
def test_results_at_many_threads_with_many_callers_and_across_a_fork(threads, batch, tmp_path):
    (tmp_path / "model").write_bytes((proto := mixed_model(batch)).SerializeToString())
    cases = write_cases(tmp_path / "cases.npz", proto, (1, 2, 7) if batch == "n" else (batch,))
    assert int(run_python(CALLERS, tmp_path / "model", threads, cases, FUSELINE_CACHE_MB="0")) >= 1


def test_a_file_saved_at_two_threads_runs_on_sixty_four(tmp_path):
    model = fuseline.load((proto := mixed_model(2)).SerializeToString(), threads=2)
    model(random(2, 32, 24, 24))
    model.save(tmp_path / "model.fsl")
    cases = write_cases(tmp_path / "cases.npz", proto, [2])
    assert run_python(CALLERS, tmp_path / "model.fsl", 64, cases) == "0"
