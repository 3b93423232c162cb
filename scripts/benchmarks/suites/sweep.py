"""Random cases that nothing was tuned on, and each operator at one and at ten times a size."""

import math
import random
from collections.abc import Iterator
from functools import partial

from ..cases import Call, Work
from ..data import LAYOUTS, Operand
from ..operators import DIRECTIONS, SHORT_DTYPES, Layer, cdist, dims, elementwise, knn, label, loss
from .host import NumPyCall
from .limits import ranked

AWKWARD = (1, 2, 3, 7, 13, 27, 32, 55, 61, 64, 96, 127, 224, 256, 509, 2048)
WINDOWS = (1, 2, 3, 4, 5, 5, 7, 9, 11, 16, 33, 101)
LOSSES = [name + suffix for name in ("smooth_l1_loss", "huber_loss") for suffix in ("", "_grad", "_and_grad")]
ROUNDS = 10  # of every function, through CuPy and PyTorch by turns; one more samples JAX and NumPy

# Bytes moved. JAX is timed by the wall clock, so its calls must outlast their dispatch.
BYTES = {"cupy": (2**10, 2**32), "torch": (2**10, 2**32), "jax": (2**29, 2**31), "numpy": (2**10, 2**23)}
# Terms. The upper end keeps the peers' broadcasts to some tens of milliseconds.
TERMS = {"cupy": (1e4, 4e9), "torch": (1e4, 4e9), "jax": (1e9, 4e9), "numpy": (1e4, 1e7)}
MAX_ELEMENTS = 2**28  # of an array that a peer unfolds, or of a result


class Draw(random.Random):
    """Draws a call of each kind for one library, with the words that set it apart."""

    library = "cupy"

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def dtype(self) -> str:
        # JAX narrows float64, and the CPU peer lacks 16-bit kernels.
        unusable = {"jax": ["float64"], "numpy": ["float16", "bfloat16"]}.get(self.library, [])
        return self.choice([dtype for dtype in (*SHORT_DTYPES, "float32") if dtype not in unusable])

    def layout(self, rank: int) -> str:
        if self.library == "jax" or self.random() < 0.35:
            return "row-major"
        return self.choice(LAYOUTS[1:] if rank > 1 else ("misaligned",))

    def operand(self, passes: int, min_rank: int) -> Operand:
        dtype, rank = self.dtype(), self.randint(min_rank, 4)
        left = self.log_uniform(*BYTES[self.library]) / passes / Operand((), dtype).nbytes
        shape: list[int] = []
        for _ in range(rank - 1):
            shape.append(self.choice([n for n in AWKWARD if n <= left]))
            left /= shape[-1]
        shape.insert(self.randrange(rank), int(left))
        return Operand(tuple(shape), dtype, self.layout(rank))

    def lrn(self, operator: str) -> tuple[Work, str]:
        while True:
            x = self.operand(3, min_rank=2)
            size, axis = self.choice(WINDOWS), self.randrange(len(x.shape))
            if x.size * (1 + size / x.shape[axis]) <= 4 * MAX_ELEMENTS:  # PyTorch pads the axis by a window
                return elementwise(operator, x, size=size, axis=axis), f"{label(x)}-axis{axis}-size{size}"

    def logsigmoid(self, operator: str) -> tuple[Work, str]:
        x = self.operand(3, min_rank=1)
        return elementwise(operator, x), label(x)

    def loss(self, operator: str) -> tuple[Work, str]:
        reduction, weighted = self.choice(("none", "mean", "sum")), self.random() < 0.35
        x = self.operand(4 + weighted, min_rank=1)
        return loss(operator, x, reduction, weighted), f"{label(x)}-{reduction}{'-weighted' * weighted}"

    def near_terms(self) -> tuple[float, float]:
        high = self.log_uniform(*TERMS[self.library])
        return high / 2, high

    def adder(self, axes: int, direction: str) -> tuple[Work, str]:
        low, high = self.near_terms()
        while True:
            batch, channels, filters = self.choice(AWKWARD[:-2]), self.choice(AWKWARD), self.choice(AWKWARD)
            groups = self.choice([1, 1, 1, math.gcd(channels, filters, 8), channels])
            sides = [
                self.choice(AWKWARD[2:]) * (self.choice((1, 31)) if axes == 1 else 1) for _ in range(axes)
            ]
            layer = Layer(
                (batch, channels, *sides),
                filters=channels if groups == channels > 1 else filters,
                kernel=self.choice((1, 3, 3, 5, 7)),
                stride=self.choice((1, 1, 1, 2, 3)),
                dilation=self.choice((1, 1, 1, 2)),
                groups=groups,
            )
            largest = max(math.prod(layer.shape) * layer.kernel**axes, math.prod(layer.output_shape))
            if low <= layer.terms <= high and largest <= MAX_ELEMENTS:
                x = Operand(layer.shape, self.dtype(), self.layout(axes + 2))
                work = layer.fused if direction == "fused" else partial(layer.work, direction)
                return work(x.dtype, x.layout), label(x).replace(dims(x.shape), str(layer))

    def cdist(self, operator: str) -> tuple[Work, str]:
        low, high = self.near_terms()
        while True:
            p, r = (int(self.log_uniform(1, 2**16)) for _ in range(2))
            shape = (*self.choice([(), (), (3,), (32,)]), p, self.choice(AWKWARD))
            # torch.cdist spends a whole block on each distance, however short.
            if low <= math.prod(shape) * r <= high and math.prod(shape[:-1]) * r <= 2**24:
                a = Operand(shape, self.dtype(), self.layout(len(shape)))
                return cdist(operator, a, r), f"{label(a)}-to-{r}"

    def knn(self) -> tuple[Work, str]:
        while True:
            queries, data = self.cdist("l1_cdist")[0].operands.values()
            if len(queries.shape) == 2:
                rows, k = data.shape[0], int(self.log_uniform(1, data.shape[0]))
                return knn(queries, rows, k), f"{label(queries)}-{k}-of-{rows}"


def cases(seed: int) -> Iterator[Call | NumPyCall]:
    draw = Draw(seed)
    kinds = [
        *(partial(draw.lrn, operator) for operator in ("lrn", "lrn_grad") * 2),  # the most ways to differ
        *(partial(draw.logsigmoid, operator) for operator in ("logsigmoid", "logsigmoid_grad")),
        *(partial(draw.loss, operator) for operator in LOSSES),
        *(partial(draw.adder, axes, direction) for axes in (1, 2) for direction in DIRECTIONS),
        *(partial(draw.cdist, operator) for operator in ("l1_cdist", "l1_cdist_grad")),
        partial(draw.knn),
        partial(draw.adder, 2, "fused"),
    ]
    plan = [(("cupy", "torch")[turn % 2], kind) for turn in range(ROUNDS) for kind in kinds]
    plan += [(("jax", "numpy")[(index + seed) % 2], kind) for index, kind in enumerate(kinds)]
    for index, (library, kind) in enumerate(plan):
        draw.library = library
        work, words = kind()
        name = f"sweep/{seed}/{index}/{library}/{work.operator}/{words}"
        if library == "numpy":
            yield NumPyCall(name, work)
        else:
            yield ranked(name, work, ("eager",), library)

    # The smaller size already outgrows the cache and fills the GPU, so that nothing else flatters it.
    for scale in (1, 10):
        x, layer = Operand((64 * scale, 96, 55, 55)), Layer((32 * scale, 64, 56, 56), 64)
        works = [
            *(elementwise(operator, x, size=5) for operator in ("lrn", "lrn_grad")),
            *(elementwise(operator, x) for operator in ("logsigmoid", "logsigmoid_grad")),
            *(loss(operator, x) for operator in ("smooth_l1_loss", "smooth_l1_loss_grad")),
            *(layer.work(direction) for direction in DIRECTIONS),
            *(cdist(name, Operand((2048 * scale, 256)), 4096) for name in ("l1_cdist", "l1_cdist_grad")),
        ]
        for work in works:
            yield Call(f"scaling/{work.operator}/{scale}x", work, limit=False, keeps_memory=True)
