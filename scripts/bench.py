"""Time cupyops beside its limits and its peers, and write the tables that the docs show.

python scripts/bench.py run                        # the cases that the docs show, with every installed peer
python scripts/bench.py report                     # rewrites the docs' tables and chart; needs no GPU
python scripts/bench.py list '*'
python scripts/bench.py run 'lrn-grid/*/f16' --peers --output lrn.json
python scripts/bench.py run sweep scaling --seed 7 --output sweep.json
python scripts/bench.py show sweep.json
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import peers, results, runner, suites, tables
from benchmarks.cases import Case
from benchmarks.libraries import installed

ROOT = Path(__file__).resolve().parents[1]
RESULTS = Path("docs/performance.json")


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in patterns)


def select(args: argparse.Namespace) -> list[Case]:
    cases = suites.all_cases(args.seed)
    for pattern in args.cases:
        if not any(matches(case.name, [pattern]) for case in cases):
            sys.exit(f"no case matches {pattern!r}; `bench.py list` shows them all")
    chosen = [case for case in cases if matches(case.name, args.cases)] if args.cases else suites.published()
    return [case for case in chosen if not matches(case.name, args.skip)]


def list_cases(args: argparse.Namespace) -> None:
    print(*(case.name for case in select(args)), sep="\n")


def has_gpu() -> bool:
    return installed("cupy") and bool(importlib.import_module("cupy").is_available())


def run(args: argparse.Namespace) -> None:
    selected = select(args)
    if not installed("torch"):
        sys.exit("the benchmark checks every result against PyTorch; install the extra torch")
    cases = [case for case in selected if installed(case.library) and (case.library == "numpy" or has_gpu())]
    if len(cases) < len(selected):
        print(f"skipping {len(selected) - len(cases)} cases for want of a GPU, CuPy or JAX")
    if not cases:
        sys.exit("nothing to run")
    chosen = [peer for peer in args.peers if installed(peers.LIBRARY[peer])]
    print(tables.summary(runner.run(cases, chosen, args.output, args.jobs)))


def show(args: argparse.Namespace) -> None:
    print(tables.summary(results.load(*args.files)))


def report(args: argparse.Namespace) -> None:
    from benchmarks import chart

    store, shown = args.root / RESULTS, [case.name for case in suites.published()]
    loaded = results.load(*filter(Path.exists, [store]), *args.files)
    published = {name: loaded[name] for name in shown if name in loaded}
    pages = [args.root / "README.md", *args.root.glob("docs/*.md")]
    texts = {page: tables.fill(page.read_text(encoding="utf-8"), published) for page in pages}
    results.save(published, store)
    for page, text in texts.items():
        page.write_text(text, encoding="utf-8")
    chart.draw(published, args.root / "docs/speed.svg")
    print(f"{len(published)} of {len(shown)} cases have results", *tables.failures(published), sep="\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, metavar="command")

    selection = argparse.ArgumentParser(add_help=False)
    selection.add_argument(
        "cases", nargs="*", help="globs for names or their first parts; by default, what the docs show"
    )
    selection.add_argument("--skip", nargs="+", default=[], metavar="GLOB", help="cases to leave out")
    selection.add_argument("--seed", type=int, default=0, help="draws the sweep's cases")

    command = commands.add_parser("list", parents=[selection], help="print the names of the cases")
    command.set_defaults(action=list_cases)

    command = commands.add_parser("run", parents=[selection], help="measure cases")
    command.add_argument(
        "--peers", nargs="*", choices=peers.LIBRARY, default=list(peers.LIBRARY), help="all, unless given"
    )
    command.add_argument("--output", type=Path, default=ROOT / RESULTS, help="the JSON file to update")
    command.add_argument(
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, 16),
        help="processes that compile beforehand",
    )
    command.set_defaults(action=run)

    command = commands.add_parser("show", help="print the tables of saved results")
    command.add_argument("files", nargs="*", type=Path, default=[ROOT / RESULTS])
    command.set_defaults(action=show)

    command = commands.add_parser("report", help="take results into the docs; redo their tables and chart")
    command.add_argument("files", nargs="*", type=Path)
    command.add_argument("--root", type=Path, default=ROOT, help="the folder of README.md and docs/")
    command.set_defaults(action=report)

    args = parser.parse_args(argv)
    args.action(args)


if __name__ == "__main__":
    main()
