import numpy as np

from oracle import floats, row, table

x, unit = np.float32([0.1, 0.9, 2.5, 7, 30]), floats(5, low=0.1, high=0.9)
edges = np.float32([-1, 0, 0.5, 1, 1.5])

test_special = table(
    *[row(op, x=x) for op in ["Erf", "Erfc", "Lgamma", "Digamma"]],
    *[row(op, x=np.float64(x)).grad() for op in ["Dawsn", "Expint", "Spence", "FresnelSin", "FresnelCos"]],
    *[row(op, x=unit).grad() for op in ["Erfinv", "Ndtri"]],
    *[row(op, **dict(zip("ax", np.meshgrid(edges, edges)))) for op in ["Igamma", "Igammac", "IgammaGradA"]],
    *[row(op, a=np.float32([1, 2]), x=np.float32([0, 1.5])).grad() for op in ["Igamma", "Igammac"]],
    row("Digamma", x=edges),
    row("Zeta", x=edges, q=np.float32(2)),
    row("Zeta", x=x + 1.5, q=unit + 1).grad(),
    row("Polygamma", a=np.float32([0, 1, 2, 3, 1]), x=x).grad(),
    row("Betainc", a=x, b=2.0, x=unit).grad(),
    row("Betainc", **dict(zip("abx", np.meshgrid(edges, edges, edges)))),
)
