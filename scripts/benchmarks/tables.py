"""Results as tables, for the terminal and for the docs."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tabulate import tabulate

from . import headline
from .cases import Record
from .figures import DEPLOYED, NETWORKS, PEERS, best, digits, ratio
from .results import Results, machines, seconds
from .suites.first_call import MOMENTS

Rows = list[dict[str, Any]]
Column = Callable[[Record], str | None]

WORST = 12  # rows in a ranking


def _show(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)


def _time(contender: str, unit: float = 1e-6) -> Column:
    return lambda record: digits(ratio(seconds(record, contender), unit))


def _best_time(peer: str) -> Column:
    return lambda record: digits(ratio(best(record, peer)[0], 1e-6))


def _memory(record: Record, contender: str = "ours") -> int | None:
    memory: int | None = record["timings"].get(contender, {}).get("memory")
    return memory


def _megabytes(contender: str) -> Column:
    return lambda record: _show(ratio(_memory(record, contender), 1e6), "{:.0f}")


def _of_limit(record: Record, contender: str = "ours") -> float | None:
    limit = seconds(record, "limit")
    return ratio(
        limit and max(limit, record.get("arithmetic", {}).get(contender, 0)), seconds(record, contender)
    )


def _least_of_limit(record: Record) -> float | None:
    """At any bits."""
    return min(filter(None, (_of_limit(record, contender) for contender in BITS)), default=None)


def _over(record: Record, *peers: str) -> float | None:
    """How many times as fast as the best of these."""
    return ratio(best(record, *peers)[0], seconds(record))


def _share(record: Record, contender: str = "ours") -> str | None:
    return _show(_of_limit(record, contender), "{:.0%}")


def _rate(contender: str = "ours") -> Column:
    return lambda record: _show(ratio(record.get("terms", 0) / 1e12, seconds(record, contender)), "{:.1f}")


def _network_time(contender: str) -> Column:
    def column(record: Record) -> str | None:
        time = _time(contender, 1e-3)(record)
        multiple = ratio(seconds(record, contender), seconds(record, "cudnn tf32"))
        return f"{time} ({multiple:.2f})" if multiple and contender != "cudnn tf32" else time

    return column


def _slower_with_fewer_bits(record: Record) -> str | None:
    exact, sixteen, eight = (seconds(record, contender) for contender in ("ours", "bits=16", "bits=8"))
    if not (exact and sixteen and eight):
        return None
    excess = max(sixteen / exact, eight / min(exact, sixteen)) - 1
    return f"by {excess:.0%}" if excess > 0.02 else "no"  # equal kernels differ by about that much


OURS = {"cupyops": _time("ours")}
LIMIT = {"of limit": _share}
RATE = {"T terms/s": _rate()}
BESIDE_PEERS: dict[str, Column] = {
    **{title: _best_time(peer) for peer, title in PEERS.items()},
    "best peer / cupyops": lambda record: digits(_over(record, *PEERS)),
}
BITS = {"ours": "exact", "bits=16": "16 bits", "bits=8": "8 bits"}
LIMITS: dict[str, Column] = {
    f"{title}{suffix}": column
    for contender, title in BITS.items()
    for suffix, column in (("", _time(contender)), (", of limit", partial(_share, contender=contender)))
}
PRECISION = {
    f"{title}{note}": _rate(f"{contender}{suffix}")
    for suffix, note in (("", ""), (" first", ", NCHW"))
    for contender, title in {**BITS, "cudnn bf16": "cuDNN bfloat16"}.items()
}
CUDNN = {"cudnn float32": "cuDNN, float32", "cudnn tf32": "cuDNN, TF32", "cudnn bf16": "cuDNN, bfloat16"}
HOST = {"ours": "cupyops", "eager one-thread": "PyTorch, one thread", "eager": "PyTorch, all cores"}
SEARCH = {"cupyops": _time("ours", 1e-3), "peak MB": _megabytes("ours"), **LIMIT}
SEARCH_PEERS = {
    "distances": "l1_cdist alone",
    "topk": "l1_cdist, topk",
    "eager": "torch.cdist, topk",
    "cuvs": "cuVS",
}
SEARCH_HOST = {
    "ours": "cupyops",
    "scikit-learn one-thread": "scikit-learn, one thread",
    "scikit-learn": "scikit-learn, all cores",
}


def _times(titles: dict[str, str], unit: float = 1e-6) -> dict[str, Column]:
    return {title: _time(contender, unit) for contender, title in titles.items()}


def _listing(unit: str, columns: dict[str, Column]) -> Callable[[Results], Rows]:
    """A row for each case."""
    return lambda results: [
        {unit: name.replace("/", " "), **{title: column(record) for title, column in columns.items()}}
        for name, record in results.items()
    ]


def _network_memory(results: Results) -> Rows:
    kept = {
        name.removesuffix("/graph"): record for name, record in results.items() if name.endswith("/graph")
    }
    return _listing("peak MB", {title: _megabytes(contender) for contender, title in NETWORKS.items()})(kept)


def _by_last_part(results: Results) -> dict[str, Results]:
    groups: dict[str, Results] = defaultdict(dict)
    for name, record in results.items():
        row, last = name.rsplit("/", 1)
        groups[row.replace("/", " ")][last] = record
    return groups


def _grid(title: str, column: Column) -> Callable[[Results], Rows]:
    """One figure for each case; the last part of its name picks the column."""
    return lambda results: [
        {title: row, **{last: column(record) for last, record in records.items()}}
        for row, records in _by_last_part(results).items()
    ]


def _scaling(results: Results) -> Rows:
    return [
        {
            "10x the input": operator,
            "time": _show(ratio(seconds(sizes["10x"]), seconds(sizes["1x"])), "{:.1f}x"),
            "memory": _show(ratio(_memory(sizes["10x"]), _memory(sizes["1x"])), "{:.1f}x"),
        }
        for operator, sizes in _by_last_part(results).items()
        if len(sizes) == 2
    ]


def _on_gpu(results: Results) -> Results:
    return {name: record for name, record in results.items() if "limit" in record["timings"]}


def _worst(score: Callable[[Record], float | None]) -> Callable[[Results], Rows]:
    def rows(results: Results) -> Rows:
        scores = {name: value for name, record in _on_gpu(results).items() if (value := score(record))}
        ranked = {name: results[name] for name in sorted(scores, key=scores.__getitem__)[:WORST]}
        return _listing("µs", {**LIMITS, **BESIDE_PEERS})(ranked)

    return rows


def _sweep(results: Results) -> Rows:
    rows = []
    for seed in dict.fromkeys(name.split("/")[0] for name in results):
        drawn = {name: record for name, record in results.items() if name.startswith(f"{seed}/")}
        gains = [gain for record in _on_gpu(drawn).values() if (gain := _over(record, "eager"))]
        large = [record for record in drawn.values() if record.get("large")]
        exact, any_bits = (list(filter(None, map(share, large))) for share in (_of_limit, _least_of_limit))
        rows.append(
            {
                "seed": seed,
                "cases": len(drawn),
                "failed": sum(seconds(record) is None for record in drawn.values()),
                "median over torch eager": f"{statistics.median(gains):.1f}x" if gains else None,
                "over 5% slower than eager": f"{sum(gain < 1 / 1.05 for gain in gains)} of {len(gains)}",
                "large dense cases under 40% of limit": f"{sum(s < 0.4 for s in exact)} of {len(exact)}",
                "at any bits": sum(share < 0.4 for share in any_bits),
            }
        )
    return rows


class Table(NamedTuple):
    cases: str  # a pattern for the start of their names; its group, if it has one, stays in the rows' names
    rows: Callable[[Results], Rows]

    def select(self, results: Results) -> Results:
        found = ((re.match(self.cases, name), record) for name, record in results.items())
        return {"".join(m.groups()) + m.string[m.end() :]: record for m, record in found if m}


PUBLISHED = {
    "headline": Table(f"({'|'.join(map(re.escape, headline.CASES))})$", headline.rows),
    "networks": Table(
        "(training/|inference/)",
        _listing("ms", {title: _network_time(contender) for contender, title in NETWORKS.items()}),
    ),
    "deployed": Table(
        "deployed/",
        _listing("ms", {title: _network_time(contender) for contender, title in DEPLOYED.items()}),
    ),
    "network-memory": Table("training/", _network_memory),
    "precision": Table("precision/", _listing("T terms/s", PRECISION)),
    "adder": Table("adder/", _listing("µs", {**OURS, **RATE, **BESIDE_PEERS})),
    "weight-gradient": Table("weight-gradient/", _listing("µs", {**OURS, **_times(CUDNN)})),
    "memory": Table("memory/", _listing("µs", {**OURS, **LIMIT, **BESIDE_PEERS})),
    "cdist": Table("cdist/", _listing("µs", {**OURS, **RATE, **BESIDE_PEERS})),
    "search": Table("search/", _listing("ms", {**SEARCH, **_times(SEARCH_PEERS, 1e-3)})),
    "search-host": Table("search-host/", _listing("ms", _times(SEARCH_HOST, 1e-3))),
    "small-call": Table(
        "small-call/",
        _listing(
            "µs", _times({"logsigmoid": "logsigmoid", "adder_conv2d": "adder_conv2d", "exp": "its own exp"})
        ),
    ),
    "numpy": Table("numpy/", _listing("ms", _times(HOST, 1e-3))),
}
TABLES = PUBLISHED | {
    "precision-resnet": Table(
        "precision-resnet/", _listing("µs", {**_times(BITS), "slower with fewer": _slower_with_fewer_bits})
    ),
    "adder-formats": Table("adder-formats/", _grid("T terms/s", _rate())),
    "adder-resnet": Table("adder-resnet/", _grid("T terms/s", _rate())),
    "adder-depthwise": Table("adder-depthwise/", _grid("share of limit", _share)),
    "memory-formats": Table("memory-formats/", PUBLISHED["memory"].rows),
    "lrn-grid": Table("lrn-grid/", _grid("share of limit", _share)),
    "cdist-shapes": Table("cdist-shapes/", PUBLISHED["cdist"].rows),
    "first-call": Table("first-call/", _listing("ms", {when: _time(when, 1e-3) for when in MOMENTS})),
    "scaling": Table("scaling/", _scaling),
    "geometries": Table("geometries/", _listing("µs", LIMITS)),
    "lrn-windows": Table("lrn-windows/", _grid("µs, by size", _time("ours"))),
    "sweep:limit": Table("sweep/", _worst(lambda record: _of_limit(record) if record["large"] else None)),
    "sweep:bits": Table(
        "sweep/", _worst(lambda record: _least_of_limit(record) if record["large"] else None)
    ),
    "sweep:eager": Table("sweep/", _worst(lambda record: _over(record, "eager"))),
    "sweep": Table("sweep/", _sweep),
}


def render(table: Table, results: Results, form: str) -> str:
    """The table in one of tabulate's formats, without its empty columns; "" if nothing was measured."""
    rows = table.rows(table.select(results))
    filled = {title for row in rows for title, cell in row.items() if cell is not None}
    rows = [{title: cell for title, cell in row.items() if title in filled} for row in rows]
    align = ["left"] + ["left" if table.rows is headline.rows else "right"] * (len(filled) - 1)
    return tabulate(rows, "keys", form, disable_numparse=True, missingval="-", colalign=align) if rows else ""


def failures(results: Results) -> list[str]:
    failed = defaultdict(list)
    for name, record in results.items():
        for contender, timing in record["timings"].items():
            if "error" in timing:
                failed[timing["error"]].append(f"{name} ({contender})")
    return [f"FAILED {names[0]} and {len(names) - 1} more: {error}" for error, names in failed.items()]


def summary(results: Results) -> str:
    """Every table that has rows, and then every error."""
    shown = {name: render(table, results, "plain") for name, table in TABLES.items() if name != "headline"}
    tables = [f"[{name}]\n{text}" for name, text in shown.items() if text]
    return "\n".join([*tables, *machines(results), *failures(results)])


def fill(page: str, results: Results) -> str:
    """Rewrite what lies between each `<!-- table NAME -->` and the next `<!-- end -->`.

    A table has a caption unless the one before it on the page was measured on the same machines.
    """
    previous: list[str] = []

    def section(match: re.Match[str]) -> str:
        nonlocal previous
        if match[1] not in PUBLISHED:
            raise ValueError(f"there is no table {match[1]!r}; use one of {', '.join(PUBLISHED)}")
        table = PUBLISHED[match[1]]
        body, used = render(table, results, "pipe") or "Not measured.", machines(table.select(results))
        if used and used != previous:
            body, previous = f"{body}\n\nMeasured on {'; '.join(used)}.", used
        return f"<!-- table {match[1]} -->\n{body}\n<!-- end -->"

    return re.sub(r"<!-- table (\S+) -->.*?<!-- end -->", section, page, flags=re.DOTALL)
