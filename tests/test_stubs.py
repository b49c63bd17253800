import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROGRAM = """\
import jaxops
from jaxops import OpDef, gen_math_ops, ops, raw_ops

scope = jaxops.Scope.new_root_scope()
a = ops.placeholder(scope, dtype="float32", shape=[None, 2])
product: jaxops.Output = ops.MatMul.new().transpose_a(True).build_instance(a, a, scope).product()
ops.top_k_v2(product.transpose() + 1, 2, scope, sorted=False).outputs[1].reshape([-1])
raw_ops.Cast(x=gen_math_ops.mat_mul(a, a, transpose_b=True), DstT="int32")
builder = OpDef.Builder().set_name("Op")
builder.add_attr_builder().set_name("T").set_type("type")
name: str = builder.build().get_attr(0).get_name()
ops.MatMul().transpose_c(True)  # wrong
ops.MatMul().transpose_a("yes")  # wrong
ops.cast(a, scope)  # wrong
ops.mat_mull(a, a)  # wrong
raw_ops.MatMul(a=a, b=a, transpose_c=True)  # wrong
gen_math_ops.mat_mul(a)  # wrong
builder.set_is_stateful("yes")  # wrong
"""


def test_mypy_accepts_correct_use_and_rejects_the_rest(tmp_path):
    pytest.importorskip("mypy")
    package = shutil.copytree(
        ROOT / "src/jaxops",
        tmp_path / "jaxops",
        ignore=shutil.ignore_patterns("__pycache__", "kernels", "data"),
    )
    for name, text in runpy.run_path(str(ROOT / "scripts/stubs.py"))["stubs"]().items():
        (package / name).write_text(text)
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--ignore-missing-imports", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(number) for number in re.findall(r"^program\.py:(\d+): error", report, re.M)} == wrong, report
    assert not re.findall(r".*\.pyi:\d+: error.*", report)
