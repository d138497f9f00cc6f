"""Lifetimes: exit, fork, and memory over many calls."""

import sys

import pytest

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_result_outlives_its_kernel(python, target):
    script = f"""
        import gc, numpy as np, ckiree as ck
        def compute():
            kernel = ck.compile(ck.Reduce(x=(10, 10), axis=1, dtype="float32"), target="{target}")
            return kernel(np.ones((10, 10), np.float32))
        result = compute()
        gc.collect()
        print(result.tolist())
    """
    assert python(script) == str([10.0] * 10)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_runs_kernels_and_exits(python):
    script = """
        import os, signal, sys, warnings, numpy as np, ckiree as ck
        warnings.simplefilter("ignore", DeprecationWarning)
        x = np.ones((10, 10), np.float32)
        ck.reduce(x, axis=1)
        if os.fork() == 0:
            signal.alarm(30)
            sys.exit(int(ck.reduce(x, axis=1)[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]), ck.reduce(x, axis=1)[0])
    """
    assert python(script) == "10 10.0"


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize("target", TARGETS)
def test_memory_is_flat(python, target):
    script = f"""
        import resource, numpy as np, ckiree as ck
        x = np.ones((512, 512, 2), np.float32)
        def peak_after(calls):
            for _ in range(calls):
                assert ck.reduce(x, axis=2, target="{target}")[-1, -1] == 2
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(-peak_after(20) + peak_after(1000))
    """
    assert int(python(script)) < 50


MEASURING = """
import os, numpy as np, ckiree as ck
def resident_after(step, numbers):
    for number in numbers:
        step(number)
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
def growth(step, first, more):
    return -resident_after(step, range(first)) + resident_after(step, range(first, first + more))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's resident memory")
def test_memory_is_flat_over_100_000_calls(python):
    script = """
x = np.ones((4, 6), np.float32)
print(growth(lambda _: ck.reduce(x, axis=1), 1000, 100_000))
"""
    assert int(python(MEASURING + script)) < 1 << 20  # The least that a call could leak is 16 bytes.


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's resident memory")
def test_memory_is_bounded_over_many_shapes_and_kernels(python):
    """Ragged rows give new shapes without compiling, and loading gives new kernels."""
    script = """
a, b = np.ones((8000, 4), np.float32), np.ones((1, 4, 4), np.float32)
print(growth(lambda rows: ck.grouped_gemm(a[:rows], b, offsets=[rows]), 3100, 4096))
binary = ck.compile(ck.Reduce(x=(4, 4), dtype="float32")).binary
print(growth(lambda _: ck.Kernel.from_bytes(binary)(b[0]), 300, 1000))
"""
    assert max(map(int, python(MEASURING + script).split())) < 4 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_fork_while_another_thread_opens_a_kernel(python):
    script = """
        import os, signal, threading, warnings, numpy as np, iree.runtime, ckiree as ck
        warnings.simplefilter("ignore", DeprecationWarning)
        kernel, x = ck.compile(ck.Reduce(x=(10,), dtype="float32")), np.ones(10, np.float32)
        opening, forked, context = threading.Event(), threading.Event(), iree.runtime.VmContext
        def paused(*arguments):
            iree.runtime.VmContext = context
            opening.set()
            forked.wait(1)
            return context(*arguments)
        iree.runtime.VmContext = paused
        threading.Thread(target=kernel, args=(x,)).start()
        assert opening.wait(30)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(int(kernel(x)))
        forked.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script) == "10"


@pytest.mark.parametrize("module", ["ml_dtypes", "iree.runtime", "iree.compiler.ir", "ckiree.lowering.spec.specs"])
def test_ctrl_c_in_a_first_call_leaves_the_process_usable(python, module, tmp_path, monkeypatch):
    monkeypatch.setenv("CKIREE_CACHE_DIR", str(tmp_path))
    script = f"""
        import signal, sys, numpy as np, ckiree as ck

        class Interrupt:
            def find_spec(self, name, *_):
                if name == {module!r}:
                    sys.meta_path.remove(self), signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        sys.meta_path.insert(0, Interrupt())
        try:
            ck.reduce(np.ones(3, "f"))
        except KeyboardInterrupt:
            print(ck.reduce(np.ones(3, "f")))
    """
    assert python(script) == "3.0"
