import numpy as np

from oracle import floats, ints, row, strings, table

test_transposing = table(
    row("Transpose", x=floats(2, 3, 4), perm=[2, 0, 1]).grad(),
    row("Transpose", x=strings([["a", "b"]]), perm=np.int64([1, 0])),
    row("Transpose", x=floats(2, 3), perm=[0, 0]).fails(),
    row("ConjugateTranspose", x=floats(2, 3, dtype=np.complex64), perm=[1, 0]).grad(),
    row("InvertPermutation", x=[3, 0, 2, 1]),
    row("InvertPermutation", x=ints(0)),
    row("InvertPermutation", x=[1, 1]).fails(),
)

test_reversing = table(
    row("Reverse", tensor=floats(2, 3), dims=[False, True]).grad(),
    row("ReverseV2", tensor=floats(2, 3, 2), axis=[-1, 0]).grad(),
    row("ReverseV2", tensor=strings(["a", "b"]), axis=np.int64([])),
    row("ReverseV2", tensor=floats(2, 3), axis=[1, -1]).fails(),
    row("ReverseSequence", input=floats(4, 2, 3), seq_lengths=[0, 4, 3], seq_dim=0, batch_dim=2).grad(),
    row("ReverseSequence", input=floats(2, 0), seq_lengths=[0, 0], seq_dim=1),
    row("ReverseSequence", input=floats(2, 3), seq_lengths=[1, 4], seq_dim=1).fails(),
    row("ReverseSequence", input=floats(2, 3), seq_lengths=[1, 1], seq_dim=0).fails(),
)

test_rolling = table(
    row("Roll", input=floats(3, 4), shift=[1, -7, 2], axis=[0, -1, 1]).grad(),
    row("Roll", input=strings(["a", "b", "c"]), shift=np.int64(-(2**30)), axis=0),
    row("Roll", input=floats(0, 2), shift=1, axis=0),
    row("Roll", input=floats(3), shift=[1, 1], axis=[0]).fails(),
)
