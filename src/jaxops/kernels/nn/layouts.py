"""Translates axes and shapes between data formats such as NHWC and NCHW."""

import numpy as np

from jaxops.kernels import Array, NumPyLike, kernel, require


def _require_permutation(src_format: str, dst_format: str) -> None:
    require(
        len(src_format) in (4, 5)
        and len(set(src_format)) == len(src_format)
        and sorted(src_format) == sorted(dst_format),
        f"the formats must order the same 4 or 5 letters, but are {src_format!r} and {dst_format!r}",
    )


@kernel("DataFormatDimMap")
def dim_map(x: Array, *, src_format: str, dst_format: str, xp: NumPyLike) -> Array:
    _require_permutation(src_format, dst_format)
    return xp.take(np.array([dst_format.index(axis) for axis in src_format], np.int32), x % len(src_format))


@kernel("DataFormatVecPermute")
def vec_permute(x: Array, *, src_format: str, dst_format: str, xp: NumPyLike) -> Array:
    _require_permutation(src_format, dst_format)
    rank = len(src_format)
    require(
        x.shape in [(rank,), (rank, 2), (rank - 2,), (rank - 2, 2)],
        f"the input must have {rank} or {rank - 2} numbers or pairs, not shape {list(x.shape)}",
    )
    axes = src_format if len(x) == rank else "DHW"[5 - rank :]
    source = [axis for axis in src_format if axis in axes]
    require(len(source) == len(x), f"the format {src_format!r} lacks some of the spatial axes {axes!r}")
    return x[np.array([source.index(axis) for axis in dst_format if axis in axes], np.int32)]
