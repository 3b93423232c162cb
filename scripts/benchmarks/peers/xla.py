"""The adder's broadcast formula for XLA, ungrouped. From patches: unrolled taps take minutes to compile."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def _patches(x: Any, weight: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    """Shaped (batch, 1, tap, row, column), to broadcast against `_filters`."""
    if groups != 1:
        raise NotImplementedError("grouped layers")
    window = weight.shape[2:], (stride, stride), [(padding, padding)] * 2
    return jax.lax.conv_general_dilated_patches(x, *window, rhs_dilation=(dilation, dilation))[:, None]


def _filters(weight: Any) -> Any:
    return weight.reshape(len(weight), -1, 1, 1)


def adder_conv2d(x: Any, weight: Any, **geometry: int) -> Any:
    return -jnp.abs(_patches(x, weight, **geometry) - _filters(weight)).sum(2)


def adder_conv2d_grad_input(grad_output: Any, x: Any, weight: Any, **geometry: int) -> Any:
    patches, fold = jax.vjp(partial(_patches, weight=weight, **geometry), x)
    terms = grad_output[:, :, None] * jnp.clip(_filters(weight) - patches, -1, 1)
    return fold(terms.sum(1, keepdims=True))[0]


def adder_conv2d_grad_weight(grad_output: Any, x: Any, weight: Any, **geometry: int) -> Any:
    terms = grad_output[:, :, None] * (_patches(x, weight, **geometry) - _filters(weight))
    return terms.sum((0, 3, 4)).reshape(weight.shape)
