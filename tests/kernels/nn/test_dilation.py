import numpy as np

from oracle import floats, ints, row, table

SAME = {"strides": [1, 2, 1, 1], "rates": [1, 1, 2, 1], "padding": "SAME"}
x, w, dy = floats(2, 5, 4, 2).round(), floats(3, 2, 2).round(), floats(2, 3, 4, 2)

test_dilation = table(
    row("Dilation2D", input=x, filter=w, **SAME).grad(),
    row("Dilation2D", input=x, filter=floats(6, 5, 2), **SAME).grad(),
    row("Dilation2D", input=np.where(x > 0, np.nan, x), filter=w, **SAME),
    row("Dilation2D", input=ints(1, 4, 4, 2, low=-9), filter=ints(2, 2, 2, low=-9), **SAME),
    row("Dilation2D", input=x, filter=floats(2, 2, 3), **SAME).fails(),
    row("Dilation2DBackpropInput", input=x, filter=w, out_backprop=dy, **SAME),
    row("Dilation2DBackpropFilter", input=x, filter=w, out_backprop=dy, **SAME),
)
