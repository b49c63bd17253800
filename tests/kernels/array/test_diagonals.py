import numpy as np
import tensorflow as tf

from oracle import floats, ints, row, table

ALIGNMENTS = "LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"
INFERRED = {"num_rows": -1, "num_cols": -1}

test_main_diagonal = table(
    row("Diag", diagonal=floats(2, 3)).grad(),
    row("Diag", diagonal=np.float32([np.inf, np.nan])),
    row("DiagPart", input=floats(2, 3, 2, 3)).grad(),
    row("DiagPart", input=floats(2, 3)).fails(),
    row("MatrixDiag", diagonal=floats(2, 3)).grad(),
    row("MatrixDiag", diagonal=[True, False]),
    row("MatrixDiagPart", input=floats(2, 3, 4)).grad(),
    row("MatrixDiagPart", input=floats(2, 0, 4)),
    row("MatrixSetDiag", input=floats(2, 4, 3), diagonal=floats(2, 3)).grad(),
    row("MatrixSetDiag", input=floats(3, 3), diagonal=floats(2)).fails(),
    row("BatchMatrixDiag", diagonal=floats(2, 3)),
    row("BatchMatrixDiagPart", input=floats(2, 3, 3)),
    row("BatchMatrixSetDiag", input=floats(2, 3, 3), diagonal=floats(2, 3)),
)

test_bands = table(
    row("MatrixDiagV2", diagonal=floats(2, 3), k=-1, num_rows=-1, num_cols=5, padding_value=9.0).grad(),
    row("MatrixDiagV2", diagonal=ints(2, 3), k=[1, 2], **INFERRED, padding_value=9),
    row("MatrixDiagV2", diagonal=ints(3), k=0, num_rows=4, num_cols=4, padding_value=0).fails(),
    row("MatrixDiagV2", diagonal=ints(3, 3), k=[0, 1], **INFERRED, padding_value=0).fails(),
    row("MatrixDiagPartV2", input=floats(3, 4), k=[-2, 1], padding_value=9.0).grad(),
    row("MatrixDiagPartV2", input=floats(3, 4), k=4, padding_value=9.0).fails(),
    row("MatrixSetDiagV2", input=floats(3, 5), diagonal=floats(3), k=1).grad(),
    *[
        each
        for align in ALIGNMENTS
        for each in (
            row(
                "MatrixDiagV3",
                diagonal=floats(5, 3),
                k=[-2, 2],
                num_rows=3,
                num_cols=4,
                padding_value=9.0,
                align=align,
            ),
            row("MatrixDiagPartV3", input=floats(2, 4, 3), k=[-2, 2], padding_value=9.0, align=align),
            row("MatrixSetDiagV3", input=floats(3, 4), diagonal=floats(5, 3), k=[-1, 3], align=align).grad(),
        )
    ],
)

test_band_part = table(
    row("MatrixBandPart", input=floats(2, 4, 5), num_lower=1, num_upper=-1).grad(),
    row("MatrixBandPart", input=ints(3, 3, dtype=bool), num_lower=-1, num_upper=0),
    row("MatrixBandPart", input=floats(2, 2), num_lower=3, num_upper=0).fails(),
    row("BatchMatrixBandPart", input=floats(3, 3), num_lower=0, num_upper=1).like(tf.linalg.band_part),
)
