import numpy as np

from oracle import bfloat16, floats, ints, row, table

test_einsum = table(
    row("Einsum", inputs=[floats(2, 3, 4), floats(4, 5)], equation="abc,cd->dab").grad(),
    row("Einsum", inputs=[floats(2, 1, 3, 4), floats(4, 5, 2)], equation="...ij,j...k->i...k").grad(),
    row("Einsum", inputs=[floats(3, 3, 2)], equation="iij->j").grad(),
    row("Einsum", inputs=[floats(3, 2, dtype=np.complex64)], equation="ij->iji"),
    row("Einsum", inputs=[ints(2, 3), ints()], equation="ab,->"),
    row("Einsum", inputs=[floats(2, 0, dtype=bfloat16)] * 2, equation="ab,cb->ac"),
    row("Einsum", inputs=[floats(2, 1), floats(3, 2)], equation="ab,bc->ac").fails(),
    row("Einsum", inputs=[floats(2, 3)], equation="...a->a").fails(),
    row("Einsum", inputs=[floats(2, 3)], equation="ab").fails(),
    row("Einsum", inputs=[floats(2, 3)], equation="abc->a").fails(),
)
