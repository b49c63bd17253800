import numpy as np
import tensorflow as tf

from oracle import floats, row, table

X = floats(40, 3)
TIES = np.arange(-600, 600, dtype=np.float32).reshape(-1, 3) / 255  # every other one is between two codes
CHANNELS = {"min": np.float32([-1, 0, 0.3]), "max": np.float32([1, 0, 1.5])}
LIMITS = {"input_min": np.float32(-1), "input_max": np.float32(0.7)}
ROWS = {"input_min": np.float32([-1, -0.1, 0]), "input_max": np.float32([1, 1.5, 0.5]), "axis": 1}


def by_columns(x, lows, highs):
    """TensorFlow's CPU kernel refuses a given range for each channel, although its documentation has one."""
    columns = zip(tf.unstack(x, axis=1), tf.unstack(lows), tf.unstack(highs))
    return tf.stack(
        [tf.quantization.quantize_and_dequantize_v2(*each, range_given=True) for each in columns], 1
    )


test_fake = table(
    row("FakeQuantWithMinMaxArgs", inputs=TIES, min=-1.0, max=1.0).grad(),
    row("FakeQuantWithMinMaxArgs", inputs=X, min=1.0, max=1.0).fails(),
    row("FakeQuantWithMinMaxArgs", inputs=X, num_bits=17).fails(),
    row("FakeQuantWithMinMaxArgsGradient", gradients=-X, inputs=X, min=-1.0, max=0.3, num_bits=2),
    row("FakeQuantWithMinMaxVars", inputs=TIES, min=-1.0, max=1.0),
    row("FakeQuantWithMinMaxVars", inputs=X, **CHANNELS).fails(),
    row("FakeQuantWithMinMaxVarsGradient", gradients=-X, inputs=X, min=-1.0, max=0.3, narrow_range=True),
    row("FakeQuantWithMinMaxVarsPerChannel", inputs=TIES, **CHANNELS).grad(),
    row("FakeQuantWithMinMaxVarsPerChannelGradient", gradients=-X, inputs=X, **CHANNELS, num_bits=3),
    row("QuantizeAndDequantize", input=X, signed_input=False, num_bits=4),
    row("QuantizeAndDequantizeV2", input=TIES, **LIMITS, range_given=True, round_mode="HALF_UP").grad(),
    row("QuantizeAndDequantizeV2", input=X, input_min=1.0, input_max=0.0, range_given=True).fails(),
    row("QuantizeAndDequantizeV3", input=X, **ROWS, num_bits=5, range_given=False, narrow_range=True),
    row("QuantizeAndDequantizeV3", input=X, **LIMITS, num_bits=0).fails(),
    row("QuantizeAndDequantizeV4", input=X, **ROWS, range_given=True).like(by_columns).grad(),
    row("QuantizeAndDequantizeV4Grad", gradients=-X, input=X, **LIMITS),
)
