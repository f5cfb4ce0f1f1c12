import sys
import threading

import numpy as np
import onnx
import pytest
from support import native
from support.seeded import normal
from support.small_models import Dense, from_text, random, run_python

import fuseline
from fuseline import trace as t
from fuseline.codegen import code_store, linker, workers
from fuseline.codegen.code_store import CodeStore
from fuseline.codegen.frame import Frame
from fuseline.cpu.backend import CpuBackend
from fuseline.ops.composites.quantization import quantize
from fuseline.runtime.store import kernels
from fuseline.runtime.store.cache import finish_writing
from fuseline.target import host_target

pytestmark = pytest.mark.usefixtures("no_recipes")


@pytest.fixture
def work(monkeypatch):
    """Counts the kernels that are written, and the object files that are compiled."""
    counts, finish, submit = {"written": 0, "compiled": 0}, Frame.finish, workers.Workers.submit

    def counting(name, function):
        return lambda *given: counts.update({name: counts[name] + 1}) or function(*given)

    monkeypatch.setattr(Frame, "finish", counting("written", finish))
    monkeypatch.setattr(workers.Workers, "submit", counting("compiled", submit))
    return counts


def as_in_a_new_process(work):
    finish_writing()
    kernels._last.clear()
    work.update(written=0, compiled=0)


def test_a_model_with_other_weights_writes_and_compiles_no_kernel(tmp_path, work):
    Dense().check(fuseline.load(Dense().write(tmp_path / "a.onnx")))
    assert work["written"] and work["compiled"]
    as_in_a_new_process(work)
    Dense(seed=1).check(fuseline.load(Dense(seed=1).write(tmp_path / "b.onnx")))
    assert work == {"written": 0, "compiled": 0}


def test_another_model_shares_the_tiles(tmp_path, work):
    Dense(64).check(fuseline.load(Dense(64).write(tmp_path / "a.onnx")))
    first = work["compiled"]
    as_in_a_new_process(work)
    weight, x = random(40, 64), random(5, 40)
    onnx.save(from_text("g (float[n, 40] x) => (float[?, ?] y) { y = MatMul(x, w) }", w=weight), tmp_path / "b.onnx")
    np.testing.assert_allclose(fuseline.load(tmp_path / "b.onnx")(x), x @ weight, atol=1e-4)
    assert work["written"] == 1 and work["compiled"] == 2 < first


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data.replace(b"ELF", b"FLE"), lambda data: b""]
)
def test_a_damaged_file_of_kernels_costs_only_time(damage, tmp_path, cache_folder, work):
    Dense().check(fuseline.load(Dense().write(tmp_path / "a.onnx")))
    as_in_a_new_process(work)
    (file,) = cache_folder.glob("*.kernels")
    data = damage(file.read_bytes())
    file.unlink()
    file.write_bytes(data)
    Dense(seed=1).check(fuseline.load(Dense(seed=1).write(tmp_path / "b.onnx")))
    assert work["written"] == 1


def test_a_model_given_as_bytes_leaves_no_kernel_on_disk(tmp_path, cache_folder, work):
    Dense(24).check(fuseline.load(Dense(24).data))
    Dense().check(fuseline.load(Dense().write(tmp_path / "a.onnx")))
    as_in_a_new_process(work)
    Dense(24).check(fuseline.load(Dense(24).write(tmp_path / "b.onnx")))
    assert work["written"] == 1


def test_a_kernel_whose_tile_was_dropped_is_made_again(monkeypatch):
    monkeypatch.setattr(code_store, "MOST_BYTES", 9000)
    monkeypatch.setattr("fuseline.runtime.session.RECENT_CODE", store := CodeStore())
    for _ in range(2):
        Dense(64).check(fuseline.load(Dense(64).data))
    assert 0 < sum(map(len, store.items.values())) <= 9000


def test_groups_that_differ_in_the_names_of_their_sizes_share_a_kernel(work):
    def both(a, b):
        return [t.tanh(t.transpose(x, [1, 0])) for x in (a, b)]

    native.check(both, *([normal(n, m), normal(m, n)] for n, m in [(3, 70), (40, 1)]), symbols=[("n", "m"), ("k", "l")])
    assert work["written"] == 1


def test_a_kernel_for_a_bounded_size_does_not_serve_any_size():
    data = from_text("g (float[n] x) => (float[n] y) { y = Exp(x) }").SerializeToString()
    for bounds, size in ({"n": 3}, 2), (None, 10_000):
        x = random(size)
        np.testing.assert_allclose(fuseline.load(data, bounds=bounds)(x), np.exp(x), rtol=1e-6)


def test_the_steps_of_an_unrolled_loop_share_their_kernels(work):
    def steps(x):
        out, h = x * 0, t.strided_slice(x, {0: (0, 1, 1)})
        for step in range(12):
            h = t.tanh(h + t.strided_slice(x, {0: (step, 1, 1)}))
            out = t.emit("update", out, h, starts=(11 - step, 0), steps=(1, 1))
        return [out]

    native.check(steps, [normal(12, 21)])
    assert work["written"] <= 5


def test_layers_that_differ_in_their_scales_share_a_kernel(work):
    def layers(x):
        return [quantize(x, t.constant(scale, x.dtype), t.constant(7, np.dtype("uint8"))) for scale in (0.3, 0.07)]

    native.check(layers, [normal(100)])
    assert work["written"] == 1


def many_kernels(x):
    return [t.tanh(x @ t.constant(np.ones((64, columns), np.float32))) for columns in range(20, 100, 16)]


def test_a_compilation_leaves_the_switch_interval_as_it_was():
    usual = sys.getswitchinterval()
    try:
        sys.setswitchinterval(0.0051)
        chosen = sys.getswitchinterval()
        compile_on_threads()
        assert sys.getswitchinterval() == chosen
    finally:
        sys.setswitchinterval(usual)


def compile_on_threads():
    graph = native.trace(many_kernels, [normal(9, 64)], [("n", None)])
    return native.compile_with(CpuBackend(host_target(), threads=4, store=CodeStore()), graph).program


def test_the_code_is_the_same_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("fuseline.system.usable_cores", lambda: 4)
    program = compile_on_threads()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compile_on_threads().objects == program.objects


def test_a_failure_of_llvm_reaches_the_caller_and_leaves_no_thread(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr("fuseline.system.usable_cores", lambda: 4)
    monkeypatch.setattr(linker.Machine, "emit", fail)
    with pytest.raises(MemoryError):
        compile_on_threads()
    assert not [thread for thread in threading.enumerate() if thread.name == "fuseline-llvm"]


def test_ctrl_c_while_a_thread_starts_leaves_none_behind():
    code = """
        import threading
        from fuseline.codegen import workers
        from fuseline.target import host_target

        def interrupted(thread, start=threading.Thread.start):
            start(thread)
            raise KeyboardInterrupt

        threading.Thread.start, workers._LEAST_CHARACTERS = interrupted, 1
        try:
            with workers.Workers(host_target(), 2) as pool:
                for key in "abc":
                    pool.submit(key, "define void @f() { ret void }")
        except KeyboardInterrupt:
            print(threading.active_count())
    """
    assert run_python(code).strip() == "1"


def test_ctrl_c_inside_llvmlite_is_raised_and_leaves_its_lock_free():
    code = """
        import _thread, threading
        import llvmlite.binding as llvm
        from fuseline.runtime.compiler import compiling

        hooks = _thread.interrupt_main, int  # The first runs just after the lock has been taken.
        try:
            with compiling():
                llvm.ffi.register_lock_callback(*hooks)
                try:
                    llvm.get_process_triple()
                finally:
                    llvm.ffi.unregister_lock_callback(*hooks)
        except KeyboardInterrupt:
            (other := threading.Thread(target=llvm.get_process_triple, daemon=True)).start()
            other.join(20)
            print(other.is_alive())
    """
    assert run_python(code).strip() == "False"


def test_a_module_that_an_exception_left_in_a_cycle_is_freed_once():
    code = """
        import gc, weakref
        from fuseline.codegen.linker import Machine
        from fuseline.target import host_target

        gc.disable()
        cycle = [Machine(host_target()).parse("define void @f() { ret void }")]
        cycle.append(cycle)
        context = weakref.ref(cycle[0]._context)
        del cycle
        gc.collect()
        print(context())
    """
    assert run_python(code, MALLOC_PERTURB_="165").strip() == "None"


def test_shared_kernels_give_the_same_bits(tmp_path):
    code = """
        import sys, numpy, fuseline
        print(fuseline.load(sys.argv[1])(numpy.linspace(-3, 3, 7 * 99, dtype="float32").reshape(7, 99)).tobytes().hex())
    """
    for name in "a", "z":
        text = f"g (float[{name}, 99] x) => (float[?, ?] y) {{ p = MatMul(x, w) y = Softmax(p) }}"
        onnx.save(from_text(text, w=random(99, 50)), tmp_path / f"{name}.onnx")
    run_python(code, tmp_path / "a.onnx")
    assert run_python(code, tmp_path / "z.onnx") == run_python(code, tmp_path / "z.onnx", FUSELINE_CACHE_MB="0")
