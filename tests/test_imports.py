"""The layers in pyproject.toml, and a runtime that stands alone."""

import re
from pathlib import Path

import ckiree as ck


def test_imports_point_one_way(python):
    script = "from importlinter.cli import lint_imports; lint_imports(no_cache=True)"
    report = python(script)
    assert "Contracts: 5 kept, 0 broken." in report, report


def test_the_runtime_needs_no_compiler(python, tmp_path):
    ck.compile(ck.Reduce(x=(4, 6), axis=1, dtype="float32")).save(tmp_path / "k.vmfb")
    script = f"""
        import sys
        sys.modules |= dict.fromkeys(["iree.compiler", "ckiree.dialects", "ckiree.ops", "ckiree.lowering"])
        import numpy as np, ckiree as ck
        kernel = ck.load({str(tmp_path / "k.vmfb")!r})
        print(kernel(np.ones((4, 6), np.float32)), kernel.describe().split()[0])
    """
    assert python(script) == "[6. 6. 6. 6.] reduce"


def test_compiling_without_the_compiler_names_its_package(python):
    script = """
        import sys
        sys.modules["iree.compiler"] = None
        import ckiree as ck
        try:
            ck.compile(ck.Reduce(x=(7, 11, 13)))
        except ck.CompileError as error:
            print(error)
    """
    assert "needs the iree-base-compiler package" in python(script)


def test_private_names_of_pytorch_are_in_one_file():
    root, private = Path(ck.__file__).parent, re.compile(r"(?:torch|Tensor)(?:\.\w+)*(?:\.| import )_[a-zA-Z]")
    names = sorted(path.name for path in root.rglob("*.py") if private.search(path.read_text()))
    assert names == ["torch_internals.py"]
