"""The functions of TensorFlow's `gen_math_ops`: their ops, names and signatures."""

import functools
import inspect

from jaxops.schema import opdefs, signatures

_OPS = """
Abs AccumulateNV2 Acos Acosh Add AddN AddV2 All Angle Any ApproximateEqual ArgMax ArgMin Asin Asinh Atan Atan2
Atanh BatchMatMul BatchMatMulV2 BatchMatMulV3 BesselI0e BesselI1e Betainc Bincount Bucketize Cast Ceil
ClipByValue Complex ComplexAbs Conj Cos Cosh Cross Cumprod Cumsum CumulativeLogsumexp DenseBincount Digamma
Div DivNoNan Equal Erf Erfc Erfinv EuclideanNorm Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
HistogramFixedWidth Igamma IgammaGradA Igammac Imag Inv InvGrad IsFinite IsInf IsNan Less LessEqual Lgamma
LinSpace Log Log1p LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean Min Minimum Mod Mul MulNoNan Ndtri
Neg NextAfter NotEqual Polygamma Pow Prod QuantizeDownAndShrinkRange QuantizedAdd QuantizedMatMul QuantizedMul
RaggedBincount Range Real RealDiv Reciprocal ReciprocalGrad RequantizationRange RequantizationRangePerChannel
Requantize RequantizePerChannel Rint Round Rsqrt RsqrtGrad SegmentMax SegmentMaxV2 SegmentMean SegmentMin
SegmentMinV2 SegmentProd SegmentProdV2 SegmentSum SegmentSumV2 Select SelectV2 Sigmoid SigmoidGrad Sign Sin
Sinh SobolSample SparseBincount SparseMatMul SparseSegmentMean SparseSegmentMeanGrad SparseSegmentMeanGradV2
SparseSegmentMeanWithNumSegments SparseSegmentSqrtN SparseSegmentSqrtNGrad SparseSegmentSqrtNGradV2
SparseSegmentSqrtNWithNumSegments SparseSegmentSum SparseSegmentSumGrad SparseSegmentSumGradV2
SparseSegmentSumWithNumSegments Sqrt SqrtGrad Square SquaredDifference Sub Sum Tan Tanh TanhGrad TruncateDiv
TruncateMod UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum Xdivy Xlog1py Xlogy
Zeta
"""
# TensorFlow spells these functions with a leading underscore. Here both spellings work.
_HIDDEN = "Abs All Any ClipByValue Complex HistogramFixedWidth Max Min Pow Range Sum"


@functools.cache
def functions() -> dict[str, str]:
    """The op of each function."""
    found = {name: op for op in _OPS.split() for name in signatures.function_names(op)}
    return found | {f"_{signatures.function_names(op)[0]}": op for op in _HIDDEN.split()}


def signature(op: str) -> inspect.Signature:
    """That of `raw_ops`, with the few parameters renamed that TensorFlow's Python renames."""
    renamed = {"t": "x", "e": "y"} if op == "Select" else {"reduction_indices": "axis"}
    parameters = signatures.signature(opdefs.get(op)).parameters.values()
    return inspect.Signature([p.replace(name=renamed.get(p.name, p.name)) for p in parameters])
