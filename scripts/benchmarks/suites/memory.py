"""The memory-bound operators, beside the streaming limit."""

from collections.abc import Iterator
from itertools import product

from ..cases import Call, Work
from ..data import Operand
from ..operators import SHORT_DTYPES, dims, elementwise, label, loss

DTYPES = ("float32", "float16", "bfloat16")
LARGE = (2**26,)  # XLA is timed by the wall clock, which its dispatch would rule on small arrays
PEERS = ("eager", "compile", "xla")

# AlexNet's and GoogLeNet's feature maps, at batches that make 32 MB or more in 16 bits.
FEATURE_MAPS = [(128, 96, 55, 55), (128, 256, 27, 27), (512, 256, 13, 13), (64, 192, 56, 56)]


def _call(suite: str, work: Work, peers: tuple[str, ...], forward: Work | None = None) -> Call:
    operator = f"{forward.operator}+backward" if forward else work.operator
    reduction = f"-{work.options['reduction']}" if "reduction" in work.options else ""
    name = f"{suite}/{operator}/{label(work.operands['x'])}{reduction}"
    return Call(name, work, peers, forward=forward, library="torch" if forward else "cupy")


def _lrn(suite: str, x: Operand, peers: tuple[str, ...]) -> Iterator[Call]:
    forward = elementwise("lrn", x, size=5)
    yield _call(suite, forward, peers)
    yield _call(suite, elementwise("lrn_grad", x, size=5), peers, forward)


def cases() -> Iterator[Call]:
    for x in (Operand(FEATURE_MAPS[0]), Operand(FEATURE_MAPS[1], "float16")):
        yield from _lrn("memory", x, (*PEERS, "compile expression", "cudnn"))
    for dtype in ("float32", "bfloat16"):
        yield _call("memory", elementwise("logsigmoid", Operand(LARGE, dtype)), PEERS)
    value, grad, both = (loss(f"smooth_l1_loss{end}", Operand(LARGE)) for end in ("", "_grad", "_and_grad"))
    yield from (_call("memory", value, PEERS), _call("memory", both, PEERS))
    yield _call("memory", grad, PEERS, value)


def further_cases() -> Iterator[Call]:
    suite = "memory-formats"
    yield from _lrn(suite, Operand(FEATURE_MAPS[3], "float16", "channels-last"), ("eager", "cudnn"))
    for operator, dtype in product(("logsigmoid", "logsigmoid_grad"), DTYPES):
        yield _call(suite, elementwise(operator, Operand(LARGE, dtype)), ("eager",))
    for suffix in ("", "_grad", "_and_grad"):
        for work in (
            loss(f"smooth_l1_loss{suffix}", Operand((32, 64, 56, 56))),
            loss(f"smooth_l1_loss{suffix}", Operand(LARGE), "none"),
            loss(f"smooth_l1_loss{suffix}", Operand(LARGE, "bfloat16")),
            loss(f"huber_loss{suffix}", Operand(LARGE), "sum"),
        ):
            yield _call(suite, work, ("eager",))

    orders = {"row-major": "first", "channels-last": "last"}
    grid = product(("lrn", "lrn_grad"), DTYPES, orders, (3, 5, 11), FEATURE_MAPS)
    for operator, dtype, layout, size, shape in grid:
        name = f"lrn-grid/{operator}/{SHORT_DTYPES[dtype]}/{orders[layout]}/size{size}/{dims(shape[2:])}"
        yield Call(name, elementwise(operator, Operand(shape, dtype, layout), size=size))
