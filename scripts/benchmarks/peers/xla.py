"""The adder's broadcast formula for XLA, ungrouped and undilated."""

from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp

# Between the taps and the sums: fused into one kernel, they take minutes to compile.
apart = jax.lax.optimization_barrier


def _patches(x: Any, weight: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    """Shaped (batch, 1, tap, row, column), to broadcast against `_filters`."""
    if groups != 1 or dilation != 1:
        raise NotImplementedError("grouped and dilated layers")
    padded = jnp.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    rows, columns = (
        [slice(tap, side - taps + tap + 1, stride) for tap in range(taps)]
        for side, taps in zip(padded.shape[2:], weight.shape[2:], strict=True)
    )
    patches = jnp.stack([padded[:, :, row, column] for row, column in product(rows, columns)], 2)
    return patches.reshape(len(x), 1, -1, *patches.shape[3:])


def _filters(weight: Any) -> Any:
    return weight.reshape(len(weight), -1, 1, 1)


def adder_conv2d(x: Any, weight: Any, **geometry: int) -> Any:
    return -jnp.abs(apart(_patches(x, weight, **geometry)) - _filters(weight)).sum(2)


def adder_conv2d_grad_input(grad_output: Any, x: Any, weight: Any, **geometry: int) -> Any:
    patches, fold = jax.vjp(partial(_patches, weight=weight, **geometry), x)
    terms = grad_output[:, :, None] * jnp.clip(_filters(weight) - apart(patches), -1, 1)
    return fold(apart(terms.sum(1, keepdims=True)))[0]


def adder_conv2d_grad_weight(grad_output: Any, x: Any, weight: Any, **geometry: int) -> Any:
    window = [geometry["stride"]] * 2, [(geometry["padding"],) * 2] * 2
    _, pullback = jax.vjp(lambda weight: jax.lax.conv_general_dilated(x, weight, *window), weight)
    return pullback(grad_output)[0] - weight * grad_output.sum((0, 2, 3))[:, None, None, None]
