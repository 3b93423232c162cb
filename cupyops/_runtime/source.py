"""The text that is compiled."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the kernels inside the package, a checkout beside it.
CUDA = _PACKAGE / "cuda" if (_PACKAGE / "cuda").is_dir() else _PACKAGE.parent / "cuda"
OPTIONS = ("-std=c++17",)


def source(file: str, architecture: int) -> str:
    """A file of cuda/ with each header pasted in once, so that CuPy's disk cache sees edits to headers."""
    seen = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (CUDA / name).read_text(encoding="utf-8").replace("#pragma once", "")
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.MULTILINE)

    return f"#define ARCHITECTURE {architecture}\n{expand(file)}"
