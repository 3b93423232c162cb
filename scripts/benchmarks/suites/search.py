"""Nearest neighbours, among rows of 128 random bytes."""

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import checks, peers
from ..cases import Case
from ..libraries import installed
from ..timing import Builder, Contender, streaming_limit

COLUMNS = 128
CHECKED_QUERIES = 4


@dataclass(frozen=True)
class Search(Case):
    queries: int
    rows: int
    k: int
    dtype: str = "float32"
    order: str = "random"  # or "nearer": each row is nearer to every query than the last; or "equal"
    beside: tuple[str, ...] = ()
    keeps_memory: bool = field(default=True, kw_only=True)

    def contenders(self) -> dict[str, Builder]:
        arrays = functools.cache(self._arrays)
        return {name: functools.partial(self._build, name, arrays) for name in ("ours", *self.beside)}

    def run_once(self, name: str) -> None:
        if name in ("ours", "distances"):  # the others compile nothing more, and take gigabytes
            super().run_once(name)

    def _arrays(self) -> tuple[Any, Any]:
        xp = importlib.import_module(self.library)
        noise = np.random.default_rng(0).bytes((self.queries + self.rows) * COLUMNS)
        values = xp.asarray(np.frombuffer(noise, np.uint8).reshape(-1, COLUMNS)).astype(self.dtype)
        queries, data = values[: self.queries], values[self.queries :]
        if self.order != "random":
            levels = np.linspace(999, 256 if self.order == "nearer" else 999, self.rows, dtype=self.dtype)
            data[:] = xp.asarray(levels)[:, None]
        return queries, data

    def _build(self, name: str, arrays: Callable[[], tuple[Any, Any]]) -> Contender:
        import cupyops

        queries, data = pair = arrays()

        def exact() -> Any:
            return peers.implementation("eager", "l1_cdist")(
                checks.as_tensor(queries[:CHECKED_QUERIES]), checks.as_tensor(data)
            )

        def check(result: Any) -> None:
            """Ties may go either way, so the indices are checked by their distances."""
            distances, indices = (checks.as_tensor(array)[:CHECKED_QUERIES] for array in result)
            matrix = exact()
            nearest = matrix.topk(self.k, largest=False).values
            checks.compare((distances, matrix.gather(1, indices)), (nearest, nearest), 1e-5)

        def searching(function: peers.Function, library: str = self.library, **options: Any) -> Contender:
            return Contender(functools.partial(function, k=self.k), [pair], library, check=check, **options)

        match name:
            case "ours":
                return searching(cupyops.l1_knn)
            case "limit":
                return streaming_limit(data.nbytes)
            case "distances":
                return Contender(
                    cupyops.l1_cdist,
                    [pair],
                    check=lambda y: checks.compare(y[:CHECKED_QUERIES], exact(), 1e-5),
                )
            case "topk":
                return searching(lambda q, d, k: cupyops.l1_cdist(q, d).topk(k, largest=False), "torch")
            case "eager":
                return searching(peers.implementation("eager", "l1_knn"), "torch")
            case "cuvs":
                return searching(_by_cuvs(data), wall_clock=True)  # it synchronises
        return searching(_by_scikit_learn(data, 1 if name.endswith("one-thread") else None))


def _by_cuvs(data: Any) -> peers.Function:
    from cuvs.neighbors import brute_force

    index = brute_force.build(data, metric="cityblock")
    return lambda queries, _, k: brute_force.search(index, queries, k)


def _by_scikit_learn(data: Any, threads: int | None) -> peers.Function:
    from sklearn.neighbors import NearestNeighbors
    from threadpoolctl import ThreadpoolController

    index, pools = NearestNeighbors(algorithm="brute", metric="manhattan").fit(data), ThreadpoolController()

    def search(queries: Any, _: Any, k: int) -> Any:
        with pools.limit(limits=threads):
            return index.kneighbors(queries, k)

    return search


def cases() -> Iterator[Search]:
    def among_a_million(queries: int, dtype: str, k: int, *beside: str, order: str = "random") -> Search:
        name = f"search/{queries}/{dtype}/k={k}" + f"/{order}" * (order != "random")
        return Search(name, queries, 10**6, k, dtype, order, beside)

    cuvs = ["cuvs"] if installed("cuvs") else []
    yield among_a_million(1000, "float32", 10, "distances", "topk", "eager", *cuvs)
    yield from (among_a_million(1000, "float32", k, "topk", *cuvs) for k in (100, 1000))
    yield from (among_a_million(1000, "float32", 10, order=order) for order in ("nearer", "equal"))
    yield among_a_million(1000, "uint8", 10, "distances", "topk")
    yield from (among_a_million(1000, "uint8", k) for k in (100, 1000))
    yield among_a_million(1, "float32", 10, "limit", "distances", "topk", "eager", *cuvs)
    yield among_a_million(1, "uint8", 10, "limit", "distances", "topk")
    on_host = ("scikit-learn one-thread", "scikit-learn")
    yield Search("search-host/100/float32/k=10", 100, 10_000, 10, beside=on_host, library="numpy", budget=0.1)
