import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "tpu"

# Logs its arguments. The first run of the user's script fails, in the given state.
GCLOUD = """#!/usr/bin/env bash
echo "$4" >> "$LOG"
[ "$4" != describe ] || echo "$STATE"
for argument; do
    if [[ $argument = "--command=cd jaxops"* ]]; then
        bash -c "printf '%s\\n' ${argument#*/python }" > "$LOG.arguments"
        [ -e "$LOG.ran" ] || { touch "$LOG.ran"; exit 255; }
    fi
done
"""


def output(script, *args):
    done = subprocess.run([sys.executable, FOLDER / script, *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_self_check_passes():
    assert output("self_check.py").count("\nok ") == 7


def test_training_resumes_with_the_losses_of_an_unbroken_run(tmp_path):
    unbroken = output("train.py", tmp_path / "whole", "--steps", 6)
    output("train.py", tmp_path / "broken", "--steps", 4)
    assert output("train.py", tmp_path / "broken", "--steps", 6) == unbroken.replace("steps 0", "steps 4")


@pytest.mark.parametrize(
    ("state", "calls"), [("PREEMPTED", "ssh describe delete create scp ssh ssh"), ("READY", "ssh describe")]
)
def test_only_a_preempted_slice_is_made_again(tmp_path, state, calls):
    for name, text in {"gcloud": GCLOUD, "git": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    settings = {
        "PROJECT_ID": "p",
        "ZONE": "z",
        "SETTLE_SECONDS": "0",
        "STATE": state,
        "LOG": f"{tmp_path}/log",
    }
    arguments = ["my script.py", "$(echo no); 'x'"]
    environment = {**settings, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", FOLDER / "slice.sh", "persist", *arguments], env=environment)
    assert (done.returncode == 0) == (state == "PREEMPTED")
    assert (tmp_path / "log").read_text().split() == calls.split()
    assert (tmp_path / "log.arguments").read_text().splitlines() == arguments
