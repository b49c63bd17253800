"""The array methods of a tensor of a graph.

Each adds its nodes in `scope`, or by default in the name scope of its newest input.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.graph.operators import Operators
from jaxops.schema import dtypes, tensors

if TYPE_CHECKING:
    from jaxops.graph.output import Output
    from jaxops.graph.scope import Scope


def _shape(value: Any) -> tensors.PartialShape:
    if isinstance(value, list | tuple) and any(isinstance(item, Operators) for item in value):
        return (len(value),)
    return value.shape if isinstance(value, Operators) else np.shape(value)


def _vector(axes: Any) -> Any:
    return [axes] if _shape(axes) == () else axes


class TensorMethods(Operators):
    def batch_to_space(self, block_size: int, crops: Any, *, scope: "Scope | None" = None) -> "Output":
        """Move blocks of the batch into height and width, then crop."""
        return self._apply("BatchToSpace", [self, crops], scope, block_size=block_size)

    def batch_to_space_nd(self, block_shape: Any, crops: Any, *, scope: "Scope | None" = None) -> "Output":
        """Move blocks of the batch into the spatial dimensions, then crop."""
        return self._apply("BatchToSpaceND", [self, block_shape, crops], scope)

    def boolean_mask(self, mask: Any, *, scope: "Scope | None" = None) -> "Output":
        """The slices at which a mask over the leading dimensions is true."""
        own, theirs, scope = self.shape, _shape(mask), self._scope_for([mask], scope)
        if theirs == () or not tensors.compatible(own and theirs and own[: len(theirs)], theirs):
            raise InvalidArgumentError(
                f"a mask of shape {tensors.format_shape(theirs)} does not fit the leading dimensions of "
                f"{tensors.format_shape(own)}"
            )
        with scope._atomic():
            positions = self._apply("Where", [mask], scope._unnamed(), T=dtypes.bool_)
            return self._apply("GatherNd", [self, positions], scope)

    def cast(self, dtype: Any, *, scope: "Scope | None" = None) -> "Output":
        """The same values in another type."""
        return self._apply("Cast", [self], scope, DstT=dtype)

    def check_numerics(self, message: str = "", *, scope: "Scope | None" = None) -> "Output":
        """The same tensor; running it fails on NaN or infinity."""
        return self._apply("CheckNumerics", [self], scope, message=message)

    def depth_to_space(
        self, block_size: int, data_format: str = "NHWC", *, scope: "Scope | None" = None
    ) -> "Output":
        """Move channels into blocks of height and width."""
        return self._apply("DepthToSpace", [self], scope, block_size=block_size, data_format=data_format)

    def expand_dims(self, axis: Any, *, scope: "Scope | None" = None) -> "Output":
        """Insert a dimension of size 1."""
        return self._apply("ExpandDims", [self, axis], scope)

    def gather(self, indices: Any, axis: Any = 0, *, scope: "Scope | None" = None) -> "Output":
        """The slices at these positions along an axis."""
        return self._apply("GatherV2", [self, indices, axis], scope)

    def gather_nd(self, indices: Any, *, scope: "Scope | None" = None) -> "Output":
        """The slices whose coordinates are the last dimension of `indices`."""
        return self._apply("GatherNd", [self, indices], scope)

    def invert_permutation(self, *, scope: "Scope | None" = None) -> "Output":
        """The permutation that undoes this one."""
        return self._apply("InvertPermutation", [self], scope)

    def list_diff(
        self, other: Any, indices_data_type: Any = dtypes.int32, *, scope: "Scope | None" = None
    ) -> tuple["Output", ...]:
        """The values that `other` lacks, and their positions."""
        return tuple(self._node("ListDiff", [self, other], scope, out_idx=indices_data_type).outputs)

    def matrix_transpose(self, conjugate: bool = False, *, scope: "Scope | None" = None) -> "Output":
        """Swap the last two dimensions."""
        scope, shape = self._scope_for([], scope), self.shape
        if shape is not None:
            if (rank := len(shape)) < 2:
                raise InvalidArgumentError(f"a tensor of shape {tensors.format_shape(shape)} is no matrix")
            return self.transpose([*range(rank - 2), rank - 1, rank - 2], conjugate, scope=scope)
        inner = scope._unnamed()
        last = self._apply("Rank", [self], inner) - 1
        leading = self._apply("Range", [0, last - 1, 1], inner)
        order = self._apply("ConcatV2", [[leading, [last, last - 1]], 0], inner)
        return self.transpose(order, conjugate, scope=scope)

    def one_hot(
        self,
        depth: Any,
        on_value: Any = None,
        off_value: Any = None,
        axis: int = -1,
        data_type: Any = None,
        *,
        scope: "Scope | None" = None,
    ) -> "Output":
        """These indices as one-hot vectors, of the values' type or else float32."""
        if data_type is None:
            given = [value for value in (on_value, off_value) if value is not None]
            typed = [value for value in given if hasattr(value, "dtype")]
            data_type = tensors.default_dtype(typed[0] if typed else given or 0.0)
        values = [1 if on_value is None else on_value, 0 if off_value is None else off_value]
        return self._apply("OneHot", [self, depth, *values], scope, axis=axis, T=data_type)

    def pad(
        self,
        paddings: Any,
        mode: str = "constant",
        constant_values: Any = None,
        *,
        scope: "Scope | None" = None,
    ) -> "Output":
        """Extend each dimension by a `[before, after]` pair. The mode is constant, reflect or symmetric."""
        if mode.upper() not in ("CONSTANT", "REFLECT", "SYMMETRIC"):
            raise InvalidArgumentError(f"the mode is 'constant', 'reflect' or 'symmetric', not {mode!r}")
        if mode.upper() != "CONSTANT":
            return self._apply("MirrorPad", [self, paddings], scope, mode=mode.upper())
        if constant_values is None:
            return self._apply("Pad", [self, paddings], scope)
        return self._apply("PadV2", [self, paddings, constant_values], scope)

    def prevent_gradient(self, message: str = "", *, scope: "Scope | None" = None) -> "Output":
        """The same tensor; differentiating through it fails."""
        return self._apply("PreventGradient", [self], scope, message=message)

    def reshape(self, shape: Any, *, scope: "Scope | None" = None) -> "Output":
        """The same elements in another shape, of which one size may be -1."""
        return self._apply("Reshape", [self, shape], scope)

    def reverse(self, axes: Any, *, scope: "Scope | None" = None) -> "Output":
        """Reverse along these axes."""
        return self._apply("ReverseV2", [self, _vector(axes)], scope)

    def reverse_sequence(
        self, sequence_lengths: Any, sequence_axis: int, batch_axis: int = 0, *, scope: "Scope | None" = None
    ) -> "Output":
        """Reverse the start of each sequence of a batch."""
        inputs = [self, sequence_lengths]
        return self._apply("ReverseSequence", inputs, scope, seq_dim=sequence_axis, batch_dim=batch_axis)

    def scatter_nd(self, updates: Any, shape: Any, *, scope: "Scope | None" = None) -> "Output":
        """Zeros of this shape, with the updates added at these indices."""
        return self._apply("ScatterNd", [self, updates, shape], scope)

    def sequence_mask(
        self, max_length: Any = None, data_type: Any = dtypes.bool_, *, scope: "Scope | None" = None
    ) -> "Output":
        """For each of these lengths, a row that is true up to it."""
        scope = self._scope_for([max_length], scope)
        inner = scope._unnamed()
        with scope._atomic():
            if max_length is None:
                longest = self._apply("Max", [self.reshape([-1], scope=inner), 0], inner)
                max_length = self._apply("Maximum", [longest, 0], inner)
            positions = self._apply("Range", [0, max_length, 1], inner)
            lengths = self.expand_dims(-1, scope=inner).cast(positions.dtype, scope=inner)
            if data_type == dtypes.bool_:
                return self._apply("Less", [positions, lengths], scope)
            return self._apply("Less", [positions, lengths], inner).cast(data_type, scope=scope)

    def slice(self, *indexers: Any, scope: "Scope | None" = None) -> "Output":
        """As `[]`: one StridedSlice for integers, slices, `...` and None. An integer may be a tensor."""
        return self._sliced(indexers, scope)

    def space_to_batch(self, block_size: int, paddings: Any, *, scope: "Scope | None" = None) -> "Output":
        """Pad height and width, then move blocks of them into the batch."""
        return self._apply("SpaceToBatch", [self, paddings], scope, block_size=block_size)

    def space_to_batch_nd(self, block_shape: Any, paddings: Any, *, scope: "Scope | None" = None) -> "Output":
        """Pad the spatial dimensions, then move blocks of them into the batch."""
        return self._apply("SpaceToBatchND", [self, block_shape, paddings], scope)

    def space_to_depth(
        self, block_size: int, data_format: str = "NHWC", *, scope: "Scope | None" = None
    ) -> "Output":
        """Move blocks of height and width into the channels."""
        return self._apply("SpaceToDepth", [self], scope, block_size=block_size, data_format=data_format)

    def split(self, split_sizes: Any, axis: Any = 0, *, scope: "Scope | None" = None) -> list["Output"]:
        """Pieces of these sizes, of which one may be -1."""
        shape = _shape(split_sizes)
        if shape is None or len(shape) != 1 or shape[0] is None:
            raise InvalidArgumentError("the sizes must be a vector of known length; see also split_evenly")
        return self._node("SplitV", [self, split_sizes, axis], scope, num_split=shape[0]).outputs

    def split_evenly(self, num_splits: int, axis: Any = 0, *, scope: "Scope | None" = None) -> list["Output"]:
        """So many pieces of one size."""
        return self._node("Split", [axis, self], scope, num_split=num_splits).outputs

    def squeeze(self, axes: Sequence[int] | int | None = None, *, scope: "Scope | None" = None) -> "Output":
        """Drop these dimensions of size 1, or all of them."""
        return self._apply("Squeeze", [self], scope, squeeze_dims=() if axes is None else _vector(axes))

    def stop_gradient(self, *, scope: "Scope | None" = None) -> "Output":
        """The same tensor, as a constant for differentiation."""
        return self._apply("StopGradient", [self], scope)

    def tile(self, multiples: Any, *, scope: "Scope | None" = None) -> "Output":
        """Repeat the whole so many times along each dimension."""
        return self._apply("Tile", [self, multiples], scope)

    def transpose(
        self, permutation: Any = None, conjugate: bool = False, *, scope: "Scope | None" = None
    ) -> "Output":
        """Permute the dimensions, or reverse their order."""
        if permutation is None and (shape := self.shape) is not None:
            permutation = np.arange(len(shape), dtype=np.int32)[::-1]
        elif permutation is None:
            inner = self._scope_for([], scope)._unnamed()
            permutation = self._apply("Range", [self._apply("Rank", [self], inner) - 1, -1, -1], inner)
        op = "ConjugateTranspose" if conjugate and self.dtype.numpy.kind == "c" else "Transpose"
        return self._apply(op, [self, permutation], scope)

    def unique(
        self, axis: Any = 0, indices_data_type: Any = dtypes.int32, *, scope: "Scope | None" = None
    ) -> tuple["Output", ...]:
        """The distinct slices along an axis, and each slice's position among them."""
        return tuple(self._node("UniqueV2", [self, _vector(axis)], scope, out_idx=indices_data_type).outputs)

    def unique_with_counts(
        self, indices_data_type: Any = dtypes.int32, *, scope: "Scope | None" = None
    ) -> tuple["Output", ...]:
        """The distinct values, each value's position among them, and their counts."""
        return tuple(self._node("UniqueWithCounts", [self], scope, out_idx=indices_data_type).outputs)

    def unstack(
        self, number: int | None = None, axis: int = 0, *, scope: "Scope | None" = None
    ) -> list["Output"]:
        """The slices along an axis. Their number is needed only if the shape does not tell it."""
        if number is None:
            shape = self.shape or ()
            number = shape[axis] if -len(shape) <= axis < len(shape) else None
        if number is None:
            raise InvalidArgumentError(
                f"the shape {tensors.format_shape(self.shape)} does not size axis {axis}; give the number"
            )
        return self._node("Unpack", [self], scope, num=number, axis=axis).outputs

    def where(self, *, scope: "Scope | None" = None) -> "Output":
        """The coordinates of the true or non-zero elements."""
        return self._apply("Where", [self], scope)
