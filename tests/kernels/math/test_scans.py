import numpy as np

from oracle import floats, ints, row, table

x = floats(2, 4)

test_scans = table(
    row("Cumsum", x=x, axis=-1, exclusive=True, reverse=True).grad(),
    row("Cumsum", x=ints(40, dtype=np.int8), axis=0),
    row("Cumsum", x=x, axis=2).fails(),
    row("Cumprod", x=np.float32([2, 3, 0, 5]), axis=0).grad(),
    row("Cumprod", x=x, axis=1, exclusive=True).grad(),
    row("CumulativeLogsumexp", x=x, axis=1, reverse=True).grad(),
    row("CumulativeLogsumexp", x=np.float32([-np.inf, 1, 500]), axis=0, exclusive=True),
)
