import numpy as np

from oracle import row, table

x = np.float64([0.1, 1.9, 2.5, 7, 30])
KINDS = ["I0", "I1", "I0e", "I1e", "J0", "J1", "Y0", "Y1", "K0", "K1", "K0e", "K1e"]

test_bessel = table(
    *[row(f"Bessel{kind}", x=x).grad() for kind in KINDS],
    *[row(f"Bessel{kind}", x=np.float32([-3, 0, 1])) for kind in ["J1", "Y0", "K1"]],
    row("BesselI1", x=np.float32(0)).grad(),
)
