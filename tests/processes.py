"""Code that must run in a fresh interpreter."""

import subprocess
import sys
from pathlib import Path


def run_python(code):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    return done.stdout + done.stderr
