"""Systems and moments that a model cannot run in, and what must still be true afterwards."""

import mmap
import os
import platform
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from support.small_models import Dense, run_python

import fuseline
from fuseline import system, target
from fuseline.runtime import weights

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@posix_only
def test_ctrl_c_during_any_import_of_the_first_load(dense, tmp_path):
    code = """
        import os, signal, sys, numpy as np, fuseline
        def interrupt(frame, event, _):
            global left
            if event == "return" and frame.f_code.co_name == "<module>" and (left := left - 1) < 0:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.ones((2, 16), "float32")
        for left in 5, 45, 75, 105, 135:
            if not os.fork():
                sys.setprofile(interrupt)
                try:
                    fuseline.load(sys.argv[1])(x, x)
                    os._exit(1)
                except KeyboardInterrupt:
                    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
                    print(fuseline.load(sys.argv[1])(x, x).sum(), flush=True)
                    os._exit(0)
            assert os.wait()[1] == 0
    """
    reference, x = dense(), np.ones((2, 16), "float32")
    sums = run_python(code, reference.write(tmp_path / "model"), FUSELINE_CACHE_MB="0").split()
    np.testing.assert_allclose(np.float32(sums), [reference.expected(x, x).sum()] * 5, rtol=1e-5)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_pages_are_private_to_a_forked_child_without_huge_pages(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    pages = system.allocate_pages(1 << 16)
    if not (child := os.fork()):
        pages[0] = 1
        os._exit(0)
    os.waitpid(child, 0)
    assert pages[0] == 0


def test_the_plain_entry_needs_no_lock_of_pythons(tmp_path):
    """Threads take and give back workspaces with the GIL released, as they do on a free-threaded Python."""
    code = """
        import ctypes, threading
        from fuseline.codegen import linker, memory
        from fuseline.codegen.builder import Code, Module
        from fuseline.codegen.registers import POINTER
        from fuseline.cpu.launch import workspace
        from fuseline.ir.types import INT64
        from fuseline.target import host_target

        code = Code(module := Module(host_target()), [POINTER, INT64], INT64)
        (head, mark), clashes = code.parameters, code.variable(0)
        with code.loop(0, 3_000_000):
            record = workspace.take(head, workspace.SLOTS)
            word = memory.offset(record, workspace.CALLER, INT64)
            memory.atomic_update("xchg", word, mark)
            clashes.set(clashes.get() + code.select(memory.atomic_load(word).eq(mark), 0, 1))
            workspace.give_back(record)
        code.finish(clashes.get())
        code.define("contend")
        library, head, found = linker.Library(linker.assemble(module), ["contend"]), ctypes.c_void_p(), []
        contend = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(library["contend"])
        run = lambda mark: found.append(contend(ctypes.addressof(head), mark))
        threads = [threading.Thread(target=run, args=[mark]) for mark in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(found)
    """
    assert run_python(code) == "[0, 0, 0, 0]"


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_system_that_forbids_executable_memory(tmp_path):
    code = """
        import ctypes, sys, fuseline
        from support.small_models import Dense
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            sys.exit(print("unsupported"))
        try:
            Dense().check(fuseline.load(sys.argv[1]))
        except fuseline.FuselineError as error:
            print(error)
    """
    if (message := run_python(code, Dense().write(tmp_path / "m.onnx"))) == "unsupported":
        pytest.skip("this kernel cannot forbid it")
    assert "make memory executable" in message


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the baseline is x86-64's")
def test_a_cpu_below_the_baseline(monkeypatch):
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: {"sse2": True, "cx16": True})
    monkeypatch.setattr(target, "_host_target", target._host_target.__wrapped__)
    with pytest.raises(fuseline.FuselineError, match=r"lacks sse4\.2, ssse3, popcnt"):
        fuseline.load(Dense().data)


def test_running_out_of_memory_is_an_error_that_passes(dense, monkeypatch):
    reference = dense()
    model = fuseline.load(reference.data)
    with monkeypatch.context() as patch, pytest.raises(fuseline.FuselineError, match="not enough memory"):
        patch.setattr(weights, "_LARGEST_PIECE", 1 << 60)
        patch.setattr(system, "HUGE_PAGE", 1 << 60)
        reference.check(model)
    huge = np.broadcast_to(np.float32(0), (1 << 50, 16))
    with pytest.raises(fuseline.FuselineError, match="memory"):
        model(huge, huge)
    reference.check(model)


@pytest.mark.parametrize(("change", "remedy"), [(torch.Tensor.to_sparse, "to_dense"), (lambda x: x.to("meta"), "meta")])
def test_a_tensor_without_dense_elements(change, remedy, dense):
    x = torch.ones(2, 16)
    for model in fuseline.load(dense().data), fuseline.compile(torch.add, (x, x)):
        with pytest.raises(fuseline.FuselineError, match=remedy):
            model(change(x), x)
