import numpy as np
import tensorflow as tf

from oracle import agree_traced, floats, row, table


def named(names, *shape, low=-2.0):
    return {name: floats(*shape, low=low, seed=seed) for seed, name in enumerate(names.split())}


CELL = named("cs_prev h_prev", 2, 3) | named("wci wcf wco", 3) | {"w": floats(7, 12), "b": floats(12)}
STEP = CELL | {"x": floats(2, 4)}
SEQUENCE = CELL | {"x": floats(3, 2, 4), "seq_len_max": np.int64(3)}
SAVED = named("i cs f o ci co h cs_grad h_grad", 3, 2, 3, low=0)
GRU = {"x": floats(2, 4), "h_prev": floats(2, 3), "w_ru": floats(7, 6), "w_c": floats(7, 3)}
GRU |= {"b_ru": floats(6), "b_c": floats(3)}

test_blocks = table(
    row("LSTMBlockCell", **STEP, use_peephole=True, cell_clip=0.5, forget_bias=0.3),
    row("LSTMBlockCell", **STEP | {"b": floats(11)}).fails(),
    row("LSTMBlockCellGrad", **STEP, **named("i cs f o ci co cs_grad h_grad", 2, 3), use_peephole=True),
    row("BlockLSTM", **SEQUENCE, cell_clip=-1.0),
    row("BlockLSTMV2", **SEQUENCE, use_peephole=True),
    row("BlockLSTMV2", **SEQUENCE | {"w": floats(6, 12)}).fails(),
    row("BlockLSTMGrad", **SEQUENCE, **SAVED, use_peephole=False).tol(1e-4),
    row("BlockLSTMGradV2", **SEQUENCE | {"seq_len_max": np.int64(2)}, **SAVED, use_peephole=True).tol(1e-4),
    row("GRUBlockCell", **GRU),
    row("GRUBlockCell", **GRU | {"b_c": floats(1)}).fails(),
    row("GRUBlockCellGrad", **GRU, **named("r u c d_h", 2, 3)),
)


def test_the_gradient_passes_the_clip_and_stops_at_the_last_step():
    names = [*CELL, "x"]

    def build(*inputs):
        lstm = tf.raw_ops.BlockLSTM(
            seq_len_max=2, **dict(zip(names, inputs)), cell_clip=0.4, use_peephole=True
        )
        return lstm.h + 2 * lstm.cs

    agree_traced(build, *[SEQUENCE[name] for name in names])
