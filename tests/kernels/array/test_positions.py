import numpy as np

from oracle import floats, ints, row, table

SORTED = np.float32([[-1, -0.0, 0, 2, 2], [3, 1, np.nan, 4, 0]])
VALUES = np.float32([[0, 2, np.nan, 9], [0, 2, 3.5, -np.inf]])

test_searching = table(
    row("LowerBound", sorted_inputs=SORTED, values=VALUES),
    row("UpperBound", sorted_inputs=SORTED, values=VALUES, out_type=np.int64),
    row("UpperBound", sorted_inputs=np.sort(ints(1, 16)), values=ints(1, 12, low=-1, high=11)),
    row("LowerBound", sorted_inputs=floats(1, 0), values=floats(1, 2)),
    row("LowerBound", sorted_inputs=floats(1, 2), values=floats(2, 2)).fails(),
)

test_unravel = table(
    row("UnravelIndex", indices=[0, 7, 23], dims=[2, 3, 4]),
    row("UnravelIndex", indices=np.int64(5), dims=np.int64([2, 3])),
    row("UnravelIndex", indices=[6], dims=[2, 3]).fails(),
    row("UnravelIndex", indices=[-1], dims=[2, 3]).fails(),
    row("UnravelIndex", indices=[0], dims=[2, 0]).fails(),
    row("UnravelIndex", indices=[0], dims=[2**20, 2**20]).fails(),
)
