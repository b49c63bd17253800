import numpy as np

from oracle import floats, ints, row, table

x = np.float32([-30, -1, 0, 0.5, 6, 30])
dy = floats(6)

test_activations = table(
    *[row(op, features=x).grad() for op in ["Relu", "Relu6", "Elu", "Selu", "Softplus", "Softsign"]],
    row("Relu", features=np.float32([np.nan, -np.inf])),
    row("Relu6", features=ints(6, low=-9)),
    row("LeakyRelu", features=x, alpha=1.5).grad(),
    *[
        row(f"{op}Grad", gradients=dy, features=x)
        for op in ["Relu", "Relu6", "LeakyRelu", "Softplus", "Softsign"]
    ],
    *[row(op, gradients=dy, outputs=x) for op in ["EluGrad", "SeluGrad"]],
    row("ReluGrad", gradients=dy[:1], features=x).fails(),
)

test_biases = table(
    row("BiasAdd", value=floats(2, 3, 4), bias=floats(3), data_format="NCHW").grad(),
    row("BiasAddV1", value=ints(2, 3), bias=ints(3)),
    row("BiasAdd", value=floats(2, 3), bias=floats(1)).fails(),
    row("BiasAddGrad", out_backprop=floats(2, 3, 4)),
    row("BiasAddGrad", out_backprop=floats(2, 3, 4), data_format="NCHW"),
)
