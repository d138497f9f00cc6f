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
