"""Finding an AMD GPU, against a stand-in for IREE's HIP driver."""

import importlib.util
import os
from types import SimpleNamespace
from unittest import mock

import iree.runtime
import pytest

from ckiree.lowering.targets import find_target
from ckiree.runtime import devices

DETAILS = "\n- amdhip64_dylib_path: /rocm-gfx94X/libamdhip64.so\n- gpu-arch-name: gfx942:sramecc+:xnack-"


@pytest.fixture(autouse=True)
def amd_machine(monkeypatch):
    driver = SimpleNamespace(query_available_devices=lambda: [{"device_id": 1}], dump_device_info=lambda _: DETAILS)
    monkeypatch.setattr(iree.runtime, "get_driver", {"hip": driver}.get)
    monkeypatch.setattr(devices, "_cuda_architecture", mock.Mock(side_effect=OSError("no driver")))
    monkeypatch.setattr(devices, "architecture", devices.architecture.__wrapped__)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize("name", ["rocm", "cuda"])
def test_the_gpu_is_found(name):
    assert find_target(name).name == devices.best_target() == "gfx942"


def test_iree_is_given_pytorchs_hip_runtime(monkeypatch, tmp_path):
    library = tmp_path / "lib" / "libamdhip64.so"
    library.parent.mkdir()
    library.touch()
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: SimpleNamespace(origin=str(tmp_path / "__init__.py")))
    devices.architecture("rocm")
    assert os.environ["IREE_HIP_DYLIB_PATH"] == f"file:{library}"
