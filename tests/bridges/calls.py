"""For the PyTorch and JAX tests: the example calls as functions of their arrays, with exact results."""

import numpy as np

import cupyops
from tests import oracles
from tests.oracles import assert_close, each, example

# The forward functions, and for each array that has one, the oracle of its gradient.
GRADIENTS = {
    "lrn": {"x": oracles.lrn_grad},
    "logsigmoid": {"x": oracles.logsigmoid_grad},
    "smooth_l1_loss": {
        "x": oracles.smooth_l1_loss_grad,
        "target": lambda g, **arguments: oracles.smooth_l1_loss_grad(-g, **arguments),
    },
    "huber_loss": {
        "x": oracles.huber_loss_grad,
        "target": lambda g, **arguments: oracles.huber_loss_grad(-g, **arguments),
    },
    "l1_cdist": {
        "a": lambda g, **arguments: oracles.l1_cdist_grad(g, **arguments)[0],
        "b": lambda g, **arguments: oracles.l1_cdist_grad(g, **arguments)[1],
    },
    "l1_knn": {
        "queries": lambda g, **arguments: oracles.l1_knn_grad(g, **arguments)[0],
        "data": lambda g, **arguments: oracles.l1_knn_grad(g, **arguments)[1],
    },
}
GRADIENTS["adder_conv1d"] = GRADIENTS["adder_conv2d"] = {
    "x": lambda g, bias, eta=None, **arguments: oracles.adder_conv2d_grad_input(g, **arguments),
    "weight": lambda g, bias, **arguments: oracles.adder_conv2d_grad_weight(g, **arguments),
    "bias": lambda g, **_: oracles.Exact(
        *(v.sum((0, *range(2, g.ndim))) for v in (oracles.f64(g), abs(oracles.f64(g))))
    ),
}
SMOOTH = [name for name in oracles.EXAMPLES if not name.startswith(("adder", "l1_"))]


class Call:
    """An example, as a function from its arrays to a tuple of results."""

    def __init__(self, name, dtype="float32", seed=0, **changes):
        self.name, self.function = name, getattr(cupyops, name)
        self.arguments = example(name, dtype, seed=seed) | changes
        self.keys = [key for key, value in self.arguments.items() if isinstance(value, np.ndarray)]
        self.arrays = [self.arguments[key] for key in self.keys]
        self.options = {key: value for key, value in self.arguments.items() if key not in self.keys}

    def __call__(self, *arrays):
        return each(self.function(**dict(zip(self.keys, arrays, strict=True)), **self.options))

    def exact(self, arrays=None):
        arguments = self.arguments | dict(zip(self.keys, arrays or self.arrays, strict=True))
        return each(getattr(oracles, self.name)(**arguments))

    def check(self, results, arrays=None):
        for result, exact in zip(results, self.exact(arrays), strict=True):
            assert_close(result, exact)

    def grad_output(self):
        """Values that every float type holds exactly."""
        return np.asarray(np.round(8 * oracles.normal(np.shape(self.exact()[0].value), seed=9)) / 8)

    def check_gradients(self, gradients):
        for key, gradient in zip(self.keys, gradients, strict=True):
            exact = GRADIENTS[self.name][key](self.grad_output(), **self.arguments)
            assert_close(gradient, exact, self.arguments[key].dtype)

    def mappings(self):
        """Which arrays `vmap` maps: all, and each alone."""
        count = len(self.keys)
        return sorted({(True,) * count, *(tuple(i == j for j in range(count)) for i in range(count))})

    def batch(self, mapped, size=3):
        """The arrays with the mapped ones stacked along a last axis, and the arrays of each item."""
        items = [
            [
                oracles.normal(a.shape, a.dtype, seed=[i, j]) if mapped[j] else a
                for j, a in enumerate(self.arrays)
            ]
            for i in range(size)
        ]
        columns = zip(zip(*items, strict=True), mapped, strict=True)
        return [np.stack(column, -1) if flag else column[0] for column, flag in columns], items


def batching_cases():
    """Every example, then the shapes and types that batching rules could get wrong."""
    row, image = oracles.normal(6), oracles.normal((4, 5, 6))
    return [
        *(Call(name) for name in oracles.EXAMPLES),
        Call("lrn_grad", axis=-1, grad_output=oracles.normal(())),
        Call("logsigmoid_grad", grad_output=2.0),
        Call(
            "huber_loss_and_grad",
            "float16",
            target=row,
            weight=abs(row),
            grad_output=np.array(1024, "float16"),
        ),
        Call("smooth_l1_loss", x=1.5, target=oracles.normal(())),
        Call("adder_conv2d", x=image),
        Call("adder_conv2d_grad_input", x=image, grad_output=oracles.normal(())),
        Call("l1_cdist_grad", a=oracles.normal((5, 7))),
    ]
