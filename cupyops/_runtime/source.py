"""The text that is compiled."""

import re
from pathlib import Path

from cupyops._plan.launches import Kernel

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the kernels inside the package, a checkout beside it.
CUDA = _PACKAGE / "cuda" if (_PACKAGE / "cuda").is_dir() else _PACKAGE.parent / "cuda"
OPTIONS = ("-std=c++17",)


def source(kernel: Kernel, architecture: int) -> str:
    """A kernel's file with each header pasted in once, so that CuPy's disk cache sees edits to headers."""
    seen = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (CUDA / name).read_text(encoding="utf-8").replace("#pragma once", "")
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.MULTILINE)

    offset = "long long" if kernel.wide else "int"
    return f"#define ARCHITECTURE {architecture}\nusing Offset = {offset};\n{expand(kernel.file)}"
