"""Every example in the README, the docs and the docstrings runs, and the pages agree with the code."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from benchmarks import results, suites, tables

import cupyops

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


def page_examples():
    """Fenced blocks: `python` is a script, and `pycon` a session whose output is checked."""
    for page in PAGES:
        for number, block in enumerate(re.findall(r"^```py(?:thon|con)\n(.*?)^```", read(page), re.M | re.S)):
            yield f"{page.name}-{number}", block, None


def docstring_examples():
    """From the source, since collecting must not import a framework."""
    for path in sorted(ROOT.glob("cupyops/**/*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(read(path))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ">>>" in (ast.get_docstring(node) or ""):
                yield node.name, ast.get_docstring(node), module


def code_of(text):
    return "".join(example.source for example in doctest.DocTestParser().get_examples(text)) or text


def cases():
    for name, text, module in (*page_examples(), *docstring_examples()):
        on_gpu = re.search(r'\bcupy[.\n]|"cuda"', code_of(text))
        yield pytest.param(text, module, id=name, marks=[pytest.mark.gpu] if on_gpu else [])


@pytest.mark.parametrize(("text", "module"), list(cases()))
def test_example_runs(text, module):
    code, names = code_of(text), {}
    for framework in ("torch", "jax", "torchvision", "onnxscript", "onnxruntime"):
        if framework in f"{code} {module}":
            pytest.importorskip(framework)
    if '"cuda"' in code and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    if module:  # a docstring may assume its module's names and the usual imports
        names = vars(pytest.importorskip(module)) | {"np": np, "cupyops": cupyops}

    if code == text:
        exec(code, names)
    else:
        session = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
        assert doctest.DocTestRunner(verbose=False).run(session).failed == 0


@pytest.mark.parametrize("name", cupyops.__all__)
def test_public_functions_have_an_example_and_a_page(name):
    assert ">>>" in getattr(cupyops, name).__doc__
    assert re.search(rf"\b{name}\b", read(ROOT / "docs/operators.md") + read(ROOT / "docs/arrays.md"))


def test_documented_signatures_are_the_real_ones():
    found = re.findall(r"^(\w+)(\(.*?\))", read(ROOT / "docs/operators.md"), re.M | re.S)
    documented = {name: text for name, text in found if name in cupyops.__all__}
    assert documented
    for name, text in documented.items():
        shown = inspect.signature(eval(f"(lambda {text[1:-1]}: None)")).parameters.values()
        real = inspect.signature(getattr(cupyops, name)).parameters.values()
        assert list(shown) == [parameter.replace(annotation=parameter.empty) for parameter in real], name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_pages_show_the_saved_results_and_nothing_else_is_saved():
    saved = results.load(ROOT / "docs/performance.json")
    assert set(saved) <= {case.name for case in suites.published()}
    for page in PAGES:
        assert tables.fill(read(page), saved) == read(page), "run `scripts/bench.py report`"
    marked = re.findall(r"<!-- table (\S+) -->", "".join(map(read, PAGES)))
    assert set(saved) == {
        name for table in marked for name in saved if tables.PUBLISHED[table].select({name: {}})
    }
