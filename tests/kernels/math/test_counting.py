import numpy as np

from oracle import floats, ints, row, table

test_counting = table(
    row("Bucketize", input=np.float32([-1, 0, 0.5, 2, np.nan]), boundaries=[0.0, 1.0, 2.0]),
    row("Bucketize", input=ints(3), boundaries=[2.0, 1.0]).fails(),
    row("Bincount", arr=ints(9), size=6, weights=floats(9)),
    row("Bincount", arr=[-1], size=6, weights=floats(0)).fails(),
    row("DenseBincount", input=ints(2, 9), size=6, weights=ints(0)),
    row("DenseBincount", input=ints(9), size=6, weights=floats(0), binary_output=True),
    row("HistogramFixedWidth", values=floats(4, 5), value_range=[-1.0, 1.0], nbins=3),
    row("HistogramFixedWidth", values=floats(4), value_range=[1.0, 1.0], nbins=3).fails(),
)
