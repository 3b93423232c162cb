"""From the benchmark's results to the docs' tables and chart."""

import json
import re

import bench
import pytest
from benchmarks import headline, suites, tables
from benchmarks.timing import Timing


def record(**seconds):
    timings = {name.replace("_", " "): {"seconds": value} for name, value in seconds.items()}
    return {"machine": "a card", "terms": 2e9, "timings": timings}


def report(root, table, *runs):
    """The rows of the table, which is marked on a page of docs/ and in the README."""
    pages = [root / "README.md", root / "docs/page.md"]
    pages[1].parent.mkdir()
    for page in pages:
        page.write_text(f"before\n<!-- table {table} -->\nstale\n<!-- end -->\nafter\n")
    for index, run in enumerate(runs):
        (root / f"{index}.json").write_text(json.dumps(run))
        bench.main(["report", str(root / f"{index}.json"), "--root", str(root)])
    readme, text = (page.read_text(encoding="utf-8") for page in pages)
    before, _, _, _, *rows, _, caption, _, after = text.splitlines()
    assert (readme, before, caption, after) == (text, "before", "Measured on a card.", "after")
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def test_a_row_comes_from_one_run_and_only_shown_cases_are_kept(tmp_path):
    first = {"adder/C/forward": record(ours=9e-3, xla=1e-3), "sweep/0/0": record(ours=1)}
    second = {"adder/C/forward": record(ours=2e-4, eager=6e-3)}
    assert report(tmp_path, "adder", first, second) == [["C forward", "200", "10.0", "6000", "30.0"]]
    assert json.loads((tmp_path / "docs/performance.json").read_text()) == second


def test_the_headline_takes_the_fastest_peer_and_shows_losses(tmp_path):
    run = {
        "training/resnet18/graph": record(ours=0.03, cudnn_tf32=0.008),
        "weight-gradient/D": record(ours=2e-4, cudnn_float32=3e-4, cudnn_bf16=5e-5),
    }
    assert [row[1:] for row in report(tmp_path, "headline", run)] == [
        ["30.0 ms exact", "8.00 ms as a CNN in TF32"],
        ["200 µs", "50.0 µs with cuDNN in bfloat16"],
    ]
    labels = re.findall(r">([^<]+)</text>", (tmp_path / "docs/speed.svg").read_text(encoding="utf-8"))
    assert {"3.8", "0.25x cuDNN in bfloat16", "a card"} <= set(labels)


def test_every_published_timing_reaches_a_table():
    assert set(headline.CASES) <= {case.name for case in suites.published()}
    for case in suites.published():
        whole = dict.fromkeys(case.contenders(), Timing(1e-4, 10**6))

        def shown(timings, case=case):
            return tables.summary({case.name: {"machine": None, **case.record(timings)}})

        for name in whole:
            assert shown(whole | {name: Timing(1e-5, 10**6)}) != shown(whole), (case.name, name)


def test_every_case_has_a_table():
    names = dict.fromkeys(case.name for case in suites.all_cases(0))
    assert all(any(table.select({name: {}}) for table in tables.TABLES.values()) for name in names)


@pytest.mark.parametrize(
    ("times", "verdict"), [((3, 2, 1), "no"), ((2, 2, 2), "no"), ((2, 3, 1), "by 50%"), ((9, 4, 5), "by 25%")]
)
def test_a_layer_that_is_slower_with_fewer_bits_is_named(times, verdict):
    timings = dict(zip(("ours", "bits=16", "bits=8"), times, strict=True))
    (row,) = tables.TABLES["precision-resnet"].rows({"layer": record(**timings)})
    assert row["slower with fewer"] == verdict


def test_an_unknown_table_is_refused():
    with pytest.raises(ValueError, match="no table 'adders'"):
        tables.fill("<!-- table adders -->\n<!-- end -->", {})
