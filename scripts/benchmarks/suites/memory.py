"""The memory-bound operators, beside the streaming limit."""

from collections.abc import Iterator
from itertools import product

from ..cases import Call, Work
from ..data import Operand
from ..operators import SHORT_DTYPES, dims, elementwise, label, loss

DTYPES = ("float32", "float16", "bfloat16")
LARGE = (2**26,)

# AlexNet's and GoogLeNet's feature maps, at batches that make 32 MB or more in 16 bits.
FEATURE_MAPS = [(128, 96, 55, 55), (128, 256, 27, 27), (512, 256, 13, 13), (64, 192, 56, 56)]
HEADLINE_LRN = [
    Operand(FEATURE_MAPS[0]),
    Operand(FEATURE_MAPS[1], "float16"),
    Operand(FEATURE_MAPS[3], "float16", "channels-last"),
]


def _peers(x: Operand, headline: bool) -> tuple[str, ...]:
    """The peers that compile for seconds run on the headline cases only."""
    if not headline:
        return ("eager",)
    # XLA has one memory order, and is timed by the wall clock, which its dispatch would rule on less data.
    xla = ["xla"] if x.layout == "row-major" and x.nbytes >= 32e6 else []
    return ("cupy", "eager", "compile", *xla)


def _call(work: Work, headline: bool, forward: Work | None = None) -> Call:
    x = work.operands["x"]
    operator = f"{forward.operator}+backward" if forward else work.operator
    reduction = f"-{work.options['reduction']}" if "reduction" in work.options else ""
    name, peers = f"memory/{operator}/{label(x)}{reduction}", _peers(x, headline)
    if forward:
        return Call(name, work, peers[1:], library="torch", forward=forward)  # CuPy has no autodiff
    return Call(name, work, peers)


def cases() -> Iterator[Call]:
    for x in HEADLINE_LRN:
        forward, grad = elementwise("lrn", x, size=5), elementwise("lrn_grad", x, size=5)
        yield from (_call(forward, True), _call(grad, True), _call(grad, True, forward))

    for operator, dtype in product(("logsigmoid", "logsigmoid_grad"), DTYPES):
        yield _call(elementwise(operator, Operand(LARGE, dtype)), dtype != "float16")

    large, batch = Operand(LARGE), Operand((32, 64, 56, 56))
    for x in (large, batch):
        forward, grad = loss("smooth_l1_loss", x), loss("smooth_l1_loss_grad", x)
        both = loss("smooth_l1_loss_and_grad", x)
        yield from (_call(forward, True), _call(grad, True), _call(both, True), _call(grad, True, forward))
    for suffix in ("", "_grad", "_and_grad"):
        yield _call(loss(f"smooth_l1_loss{suffix}", large, "none"), False)
        yield _call(loss(f"smooth_l1_loss{suffix}", Operand(LARGE, "bfloat16")), False)
        yield _call(loss(f"huber_loss{suffix}", large, "sum"), False)

    orders = {"row-major": "first", "channels-last": "last"}
    grid = product(("lrn", "lrn_grad"), DTYPES, orders, (3, 5, 11), FEATURE_MAPS)
    for operator, dtype, layout, size, shape in grid:
        name = f"lrn-grid/{operator}/{SHORT_DTYPES[dtype]}/{orders[layout]}/size{size}/{dims(shape[2:])}"
        yield Call(name, elementwise(operator, Operand(shape, dtype, layout), size=size))
