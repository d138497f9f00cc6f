"""Artifacts for another machine's CPU."""

import re

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

import ckiree as ck
from ckiree.runtime import devices
from tests.lowering.test_targets import compiled

PROBLEM = ck.Reduce(x=(3, 256), axis=1, dtype="float32")


@pytest.mark.parametrize(
    "target, has, lacks",
    [("x86-64-v3", "ldmxcsr.*ymm", "zmm"), ("x86-64-v4", "ldmxcsr.*zmm", "FPCR"), ("aarch64", r"FPCR.*\.4s", "xmm")],
)
def test_the_code_has_the_targets_vectors_and_mode(target, has, lacks):
    manifest, (text,) = compiled(PROBLEM, target)
    assert re.search(has, text, re.DOTALL) and lacks not in text
    assert ("AVX512F" in manifest.cpu_features, "ASIMD" in manifest.cpu_features) == ("v4" in target, "aarch" in target)


def test_a_call_needs_the_targets_instructions(monkeypatch, tmp_path):
    x, runs_here = np.full((3, 256), 2.0**-140, np.float32), not devices.missing_cpu_features(["AVX2"])
    kernel = ck.compile(PROBLEM, target="x86-64-v3")
    assert not runs_here or kernel(x).tolist() == [2.0**-132] * 3
    kernel.save(tmp_path / "k.vmfb")
    monkeypatch.setitem(__cpu_features__, "AVX2", False)
    loaded = ck.load(tmp_path / "k.vmfb")
    with pytest.raises(ck.DeviceError, match="this x86-64-v3 kernel needs .*AVX2"):
        loaded(x)
