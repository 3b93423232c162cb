"""Results as tables, for the terminal and for the docs."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from .cases import Record
from .results import Results, seconds

Rows = list[dict[str, Any]]
Column = Callable[[Record], str | None]

PEERS = {"cupy": "CuPy", "eager": "torch eager", "compile": "torch.compile", "xla": "XLA"}
WORST = 12  # rows in a ranking


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def _show(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)


def _time(contender: str, unit: float = 1e-6) -> Column:
    def column(record: Record) -> str | None:
        value = _ratio(seconds(record, contender), unit)
        return _show(value, "{:.0f}" if value and value >= 100 else "{:.1f}")

    return column


def _memory(record: Record, contender: str = "ours") -> int | None:
    memory: int | None = record["timings"].get(contender, {}).get("memory")
    return memory


def _of_limit(record: Record) -> float | None:
    limit = seconds(record, "limit")
    return _ratio(limit and max(limit, record.get("arithmetic", 0)), seconds(record))


def _over(record: Record, *contenders: str) -> float | None:
    """How many times as fast as the best of these."""
    best = min(filter(None, (seconds(record, contender) for contender in contenders)), default=None)
    return _ratio(best, seconds(record))


def _share(record: Record) -> str | None:
    return _show(_of_limit(record), "{:.0%}")


def _rate(record: Record) -> str | None:
    return _show(_ratio(record.get("terms", 0) / 1e12, seconds(record)), "{:.1f}")


def _megabytes(contender: str) -> Column:
    return lambda record: _show(_ratio(_memory(record, contender), 1e6), "{:.0f}")


OURS = {"cupyops µs": _time("ours")}
LIMIT = {"limit µs": _time("limit"), "of limit": _share}
RATE = {"T terms/s": _rate}
BESIDE_PEERS: dict[str, Column] = {
    **{f"{title} µs": _time(peer) for peer, title in PEERS.items()},
    "over best peer": lambda record: _show(_over(record, *PEERS), "{:.2f}x"),
}


def _beside(title: str, unit: str, scale: float) -> dict[str, Column]:
    return {
        f"cupyops {unit}": _time("ours", scale),
        f"{title} {unit}": _time("baseline", scale),
        "time ratio": lambda record: _show(_ratio(seconds(record), seconds(record, "baseline")), "{:.2f}"),
    }


def _listing(columns: dict[str, Column]) -> Callable[[Results], Rows]:
    """A row for each case."""
    return lambda results: [
        {"case": name.replace("/", " "), **{title: column(record) for title, column in columns.items()}}
        for name, record in results.items()
    ]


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


def _adder(results: Results) -> Rows:
    """Adds a row for both gradients, in which each contender's time is the sum of its two."""
    rows = {}
    for layer, records in _by_last_part(results).items():
        rows.update({f"{layer} {direction}": record for direction, record in records.items()})
        if {"grad_input", "grad_weight"} <= records.keys():
            grads = records["grad_input"], records["grad_weight"]
            pairs = {name: [seconds(grad, name) or 0 for grad in grads] for name in grads[0]["timings"]}
            sums = {name: {"seconds": sum(pair)} for name, pair in pairs.items() if all(pair)}
            rows[f"{layer} both gradients"] = {"terms": 2 * grads[0].get("terms", 0), "timings": sums}
    return _listing({**OURS, **RATE, **BESIDE_PEERS, "cuDNN conv (TF32) µs": _time("cudnn")})(rows)


def _scaling(results: Results) -> Rows:
    return [
        {
            "10x the input": operator,
            "time": _show(_ratio(seconds(sizes["10x"]), seconds(sizes["1x"])), "{:.1f}x"),
            "memory": _show(_ratio(_memory(sizes["10x"]), _memory(sizes["1x"])), "{:.1f}x"),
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
        return _listing({**OURS, **LIMIT, **BESIDE_PEERS})(ranked)

    return rows


def _sweep(results: Results) -> Rows:
    rows = []
    for seed in dict.fromkeys(name.split("/")[0] for name in results):
        drawn = {name: record for name, record in results.items() if name.startswith(f"{seed}/")}
        gains = [gain for record in _on_gpu(drawn).values() if (gain := _over(record, "eager"))]
        shares = [
            share for record in drawn.values() if record.get("streams") and (share := _of_limit(record))
        ]
        rows.append(
            {
                "seed": seed,
                "cases": len(drawn),
                "failed": sum(seconds(record) is None for record in drawn.values()),
                "median over torch eager": f"{statistics.median(gains):.1f}x" if gains else None,
                "over 5% slower than eager": f"{sum(gain < 1 / 1.05 for gain in gains)} of {len(gains)}",
                "large dense cases under 80% of limit": f"{sum(s < 0.8 for s in shares)} of {len(shares)}",
            }
        )
    return rows


# A table's cases are those whose names start with its own, up to the colon.
TABLES: dict[str, Callable[[Results], Rows]] = {
    "memory": _listing({**OURS, **LIMIT, **BESIDE_PEERS}),
    "lrn-grid": _grid("share of limit", _share),
    "adder": _adder,
    "adder-formats": _grid("T terms/s", _rate),
    "adder-resnet": _grid("T terms/s", _rate),
    "adder-depthwise": _grid("share of limit", _share),
    "cdist": _listing({**OURS, **RATE, **LIMIT, **BESIDE_PEERS}),
    "small-call": _listing(_beside("baseline", "µs", 1e-6)),
    "numpy": _listing(
        {
            **_beside("expression", "ms", 1e-3),
            "memory / input": lambda record: _show(_ratio(_memory(record), record.get("input")), "{:.1f}"),
        }
    ),
    "first-call": _listing({f"{when} ms": _time(when, 1e-3) for when in ("cold", "cached", "new batch")}),
    "training": _listing(
        {
            **_beside("Conv2d", "ms", 1e-3),
            "cupyops MB": _megabytes("ours"),
            "Conv2d MB": _megabytes("baseline"),
        }
    ),
    "scaling": _scaling,
    "sweep:limit": _worst(_of_limit),
    "sweep:streaming": _worst(lambda record: _of_limit(record) if record.get("streams") else None),
    "sweep:eager": _worst(lambda record: _over(record, "eager")),
    "sweep": _sweep,
}


def _cases_of(table: str, results: Results) -> Results:
    prefix = table.split(":")[0] + "/"
    return {name.removeprefix(prefix): record for name, record in results.items() if name.startswith(prefix)}


def render(table: str, results: Results, form: str) -> str:
    """The table in one of tabulate's formats, without its empty columns; "" if nothing was measured."""
    rows = TABLES[table](_cases_of(table, results))
    filled = {title for row in rows for title, cell in row.items() if cell is not None}
    rows = [{title: cell for title, cell in row.items() if title in filled} for row in rows]
    align = ["left"] + ["right"] * (len(filled) - 1)
    return tabulate(rows, "keys", form, disable_numparse=True, missingval="-", colalign=align) if rows else ""


def summary(results: Results) -> str:
    """Every table that has rows, and then every error."""
    tables = [f"[{table}]\n{text}" for table in TABLES if (text := render(table, results, "plain"))]
    failed = defaultdict(list)
    for name, record in results.items():
        for contender, timing in record["timings"].items():
            if "error" in timing:
                failed[timing["error"]].append(f"{name} ({contender})")
    errors = [f"FAILED {names[0]} and {len(names) - 1} more: {error}" for error, names in failed.items()]
    return "\n".join([*tables, *errors])


def fill(page: str, results: Results) -> str:
    """Rewrite what lies between each `<!-- table NAME -->` and the next `<!-- end -->`."""

    def section(match: re.Match[str]) -> str:
        table = match[1]
        if table not in TABLES:
            raise ValueError(f"there is no table {table!r}; use one of {', '.join(TABLES)}")
        machines = "; ".join(
            dict.fromkeys(record["machine"] for record in _cases_of(table, results).values())
        )
        text = render(table, results, "pipe")
        body = f"{text}\n\nMeasured on {machines}." if text else "Not measured."
        return f"<!-- table {table} -->\n{body}\n<!-- end -->"

    return re.sub(r"<!-- table (\S+) -->.*?<!-- end -->", section, page, flags=re.DOTALL)
