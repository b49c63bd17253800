"""Runs a JAX function of arrays whose sizes vary as one program of fixed shapes.

XLA compiles for fixed shapes. Here the function is traced once with symbolic sizes, and the trace is then
evaluated on arrays that are padded to a bound, with each true size as a run-time number:

    f32[n] -> mean    becomes    f32[8], n -> sum(where(iota < n, x, 0)) / n

The padding may hold anything, even NaN. Each lax primitive has a rule that keeps it out of the real
elements (`rules/`). This package knows nothing of TensorFlow's ops.
"""

from jaxops.padded.calling import ENCLOSING, Symbols, Trace, TrueShapes, step
from jaxops.padded.comparisons import watched
from jaxops.padded.evaluate import define
from jaxops.padded.result import PaddedArray
from jaxops.padded.site import NoRule
from jaxops.padded.sizes import Range
from jaxops.padded.work import Work

__all__ = [
    "ENCLOSING",
    "NoRule",
    "PaddedArray",
    "Range",
    "Symbols",
    "Trace",
    "TrueShapes",
    "Work",
    "define",
    "step",
    "watched",
]
