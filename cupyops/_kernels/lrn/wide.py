"""The launches of cuda/lrn/wide.cu and coarse.cu."""

from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arrays import Array, dense
from cupyops._kernels.lrn.problem import Arrays, Problem
from cupyops._plan.gpu import WARP
from cupyops._plan.integers import ceil_div, round_up
from cupyops._plan.launches import Kernel, Planner, template
from cupyops._plan.structs import Struct, divisors, each, ints, pack

RUN, MOST_THREADS = 9, {"float32": 512, "float64": 384}  # as in cuda/lrn/windows.cuh
THREADS = 256  # that a block is filled up to, with further images
# The reach of a window up to which one pass is quicker. The runs of a wider one still make a window of RUN,
# and the gradient's tile has room for its own runs and those around them.
ONE_PASS_REACH, ONE_PASS_GRADIENT_REACH = 88, 128


class Level(NamedTuple):
    """The problem itself, or the sums of its runs."""

    planner: Planner
    problem: Problem
    formula: Struct

    @property
    def is_coarse(self) -> bool:
        p = self.problem
        return p.before + p.after > (ONE_PASS_GRADIENT_REACH if p.gradient else ONE_PASS_REACH)

    def temporary(self) -> Array:
        p = self.problem
        return self.planner.temporary(dense((p.images, p.channels, p.columns), p.types[0]))

    def runs(self) -> "Level":
        """With the window of the runs that lie wholly in the core of a run's windows."""
        p = self.problem
        before, after = ((n + 1) // RUN - 1 for n in (p.before, p.after))
        coarse = p._replace(channels=ceil_div(p.channels, RUN), before=before, after=after)
        return self._replace(problem=coarse)

    def mirrored(self) -> "Level":
        p = self.problem
        return self._replace(problem=p._replace(before=p.after, after=p.before))

    def cores(self, array: Array, squares: bool = False) -> Array:
        runs = self.runs()
        sums = runs.temporary()
        self.launch(template("run_sums", squares, sums.dtype, array.dtype), sums, array)
        return runs.window_sums(sums)

    def window_sums(self, array: Array) -> Array:
        cores, out = self.cores(array) if self.is_coarse else None, self.temporary()
        self.launch(template("window_sums", self.is_coarse, out.dtype), out, array, cores)
        return out

    def launch(
        self, name: str, *arrays: Array | None, file: str = "lrn/coarse.cu", halo: bool = False
    ) -> None:
        """With a `halo`, a tile also has the runs that its mirrored windows reach, in shared memory."""
        p, dtype = self.problem, self.problem.types[0]
        all_runs, most_threads = ceil_div(p.channels, RUN), MOST_THREADS[dtype]
        lead, trail = (ceil_div(n, RUN) * halo for n in (p.after, p.before))
        # Fewer columns make room for more runs.
        wanted_runs = min(all_runs, self.planner.gpu.tuning.lrn.runs_per_halo_run * (lead + trail))
        most_columns = next((n for n in (WARP, 16) if n * wanted_runs <= most_threads), 8)
        column_tiles = ceil_div(p.columns, most_columns)
        columns = ceil_div(p.columns, column_tiles)
        most_runs = most_threads // columns
        if all_runs <= most_runs:
            lead = trail = 0
        run_tiles = ceil_div(all_runs, most_runs - lead - trail)
        owned = ceil_div(all_runs, run_tiles)
        runs = lead + owned + trail
        images = max(1, THREADS // (runs * columns))
        threads = round_up(images * runs * columns, WARP)
        parameters = pack(
            p.fields(self.formula),
            each(ints, before=p.before, after=p.after, tile_images=images),
            each(ints, lead=lead * RUN, owned=owned * RUN),
            each(divisors, tile_columns=columns, tile_runs=runs),
            each(divisors, column_tiles=column_tiles, run_tiles=run_tiles),
        )
        shared = threads * RUN * _dtypes.ITEMSIZE[dtype] * halo
        blocks = column_tiles * run_tiles * ceil_div(p.images, images)
        self.planner.launch(Kernel(file, name, p.wide), blocks, threads, shared, parameters, *arrays)


def add_wide(planner: Planner, problem: Problem, formula: Struct, arrays: Arrays) -> None:
    level, (_, x, g) = Level(planner, problem, formula), arrays
    name = template("lrn_coarse" if level.is_coarse else "lrn_wide", problem.gradient, *problem.types)
    if not level.is_coarse:
        return level.launch(name, *arrays, file="lrn/wide.cu", halo=problem.gradient)
    cores, terms, term_cores = level.cores(x, squares=True), None, None
    if problem.gradient:
        runs = level.mirrored().runs()
        terms, sums = level.temporary(), runs.temporary()
        level.launch(template("lrn_terms", *problem.types), terms, sums, x, g, cores)
        term_cores = runs.window_sums(sums)
    return level.launch(name, *arrays, cores, terms, term_cores)
