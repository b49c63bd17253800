"""Port recorded models with the command, lint the code, and compare its outputs with the recorded ones.

    python scripts/check_ported_models.py MODELS_DIR [NAME...] [--keep FOLDER]

Each model's folder has case.json, inputs.npz and expected.npz. Those marked `jit` are ported.
"""

import argparse
import json
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np


def arrays(path: Path) -> list[np.ndarray]:
    with np.load(path) as file:
        return [file[key] for key in sorted(file, key=lambda key: (len(key), key))]


def port(folder: Path, case: dict[str, Any], out: Path) -> None:
    out.mkdir(parents=True)
    np.savez(out / "inputs.npz", **dict(zip(case["inputs"], arrays(folder / "inputs.npz"))))
    command = ["port", folder / case["path"], "-o", out, "--inputs", out / "inputs.npz"]
    if case["signature"]:
        command += ["--signature", case["signature"]]
    else:
        command += ["--outputs", ",".join(case["outputs"])]
    if case["checkpoint"]:
        command += ["--checkpoint", folder / case["checkpoint"]]
    subprocess.run([sys.executable, "-m", "jaxops", *command], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([sys.executable, "-m", "ruff", "check", "--quiet", out / "model.py"], check=True)


def compare(folder: Path, case: dict[str, Any], source: Path) -> None:
    model = runpy.run_path(str(source))
    keywords = [re.sub(r"\W", "_", name.removesuffix(":0")) for name in case["inputs"]]
    inputs, state = dict(zip(keywords, arrays(folder / "inputs.npz"))), model["load_state"]()
    for recording in sorted(folder.glob("expected*.npz")):
        outputs, state = jax.jit(model["apply"])(state, **inputs)
        for key, wanted in zip(case["outputs"], arrays(recording), strict=True):
            np.testing.assert_allclose(outputs[key], wanted, 1e-3, 1e-3 * np.abs(wanted).max(), err_msg=key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, metavar="MODELS_DIR")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--keep", type=Path, help="a new folder for the written code")
    args = parser.parse_args()
    cases = {path.parent: json.loads(path.read_text()) for path in sorted(args.models.glob("*/case.json"))}
    cases = {f: case for f, case in cases.items() if case.get("jit") and f.name in (args.names or [f.name])}
    if not cases:
        sys.exit(f"{args.models} has no such model")
    with tempfile.TemporaryDirectory() as scratch:
        for folder, case in cases.items():
            source = Path(args.keep or scratch, folder.name, "model.py")
            port(folder, case, source.parent)
            compare(folder, case, source)
            text = source.read_text("utf-8")
            needs = (
                "jaxops.raw_ops" if re.search(r"^(import|from) jaxops", text, re.MULTILINE) else "JAX alone"
            )
            print(f"{folder.name:28} {len(text.splitlines()):4} lines, {needs}", flush=True)
    print(f"{len(cases)} models port, pass ruff and give their recorded outputs")


if __name__ == "__main__":
    main()
