import numpy as np

from oracle import floats, ints, row, table

FIXED = {"pooling_ratio": [1, 1.44, 2.3, 1], "deterministic": True, "seed": 3}
TIES = ints(2, 9, 8, 2, high=3)
EDGES = {"row_pooling_sequence": np.int64([0, 1, 6, 9]), "col_pooling_sequence": np.int64([0, 5, 8])}
MAXIMA = np.maximum.reduceat(np.maximum.reduceat(TIES, [0, 1, 6], 1), [0, 5], 2)
GRAD = floats(2, 3, 2, 2)

test_pooling = table(
    row("FractionalMaxPool", value=np.float32(TIES), overlapping=True, **FIXED).grad(),
    row("FractionalMaxPool", value=TIES, pseudo_random=True, **FIXED),
    row("FractionalAvgPool", value=floats(2, 9, 8, 2), overlapping=True, pseudo_random=True, **FIXED).grad(),
    row("FractionalAvgPool", value=TIES * -7, **FIXED),
    row("FractionalAvgPool", value=TIES, **FIXED | {"deterministic": False}).fails(),
    row("FractionalMaxPool", value=TIES, **FIXED | {"pooling_ratio": [1, 10, 1, 1]}).fails(),
    row("FractionalMaxPool", value=TIES, **FIXED | {"pooling_ratio": [2, 1, 1, 1]}).fails(),
    row(
        "FractionalMaxPoolGrad",
        orig_input=np.float32(TIES),
        orig_output=np.float32(MAXIMA),
        out_backprop=GRAD,
        **EDGES,
    ),
    row(
        "FractionalAvgPoolGrad",
        orig_input_tensor_shape=np.int64(TIES.shape),
        out_backprop=GRAD,
        overlapping=True,
        **EDGES,
    ),
)
