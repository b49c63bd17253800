import numpy as np

from oracle import floats, row, table

logits = floats(2, 3)

test_losses = table(
    row("L2Loss", t=logits).grad(),
    *[row(op, logits=logits * 50).grad() for op in ["Softmax", "LogSoftmax"]],
    row("Softmax", logits=floats(3, 4, 2) * 50).grad(),
    row("Softmax", logits=np.float32([[-np.inf, 0], [np.inf, 0], [np.nan, 1], [-np.inf, -np.inf]])),
    row("Softmax", logits=np.float16([[-np.inf, 0, 1]])),
    row("SoftmaxCrossEntropyWithLogits", features=logits, labels=floats(2, 3, low=0)).grad(),
    row("SoftmaxCrossEntropyWithLogits", features=logits, labels=floats(1, 3, low=0)),
    row("SparseSoftmaxCrossEntropyWithLogits", features=logits, labels=[2, 0]).grad(),
    row("SparseSoftmaxCrossEntropyWithLogits", features=logits, labels=[3, 0]).fails(),
)
