"""Compiles for a TPU slice with the real compiler, on a machine that has no TPU. docs/tpu.md is the guide."""

from jaxops.tpu.compiling import compile
from jaxops.tpu.report import HostNode, Report
from jaxops.tpu.slices import prepare_libtpu as _prepare_libtpu

__all__ = ["HostNode", "Report", "compile"]

_prepare_libtpu()
