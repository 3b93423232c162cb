"""AdderNet's L1 convolution."""

from collections.abc import Sequence
from typing import Any

from cupyops._bridges import call
from cupyops._ops.adder.operators import ADDER, ADDER_FUSED, ADDER_GRAD_INPUT, ADDER_GRAD_WEIGHT
from cupyops._ops.adder.settings import FusedSettings, PerAxis, adder_settings


def adder_conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    eta: float | None = None,
    bits: int | None = None,
    x_range: Sequence[float] | None = None,
    out: Any = None,
) -> Any:
    """AdderNet's convolution: ``bias - sum |x - weight|`` over each patch.

    The padding is zeros, so a padded tap counts ``|weight|``. PyTorch and JAX differentiate it with the
    surrogate gradients of Chen et al. (CVPR 2020), `adder_conv2d_grad_input` and `adder_conv2d_grad_weight`.

    Parameters
    ----------
    x : array
        Of shape ([batch,] channels, height, width).
    weight : array
        Of shape (filters, channels / groups, kernel height, kernel width).
    bias : array, optional
        Of shape (filters,).
    stride : int or pair of ints
        The step between patches.
    padding : int, pair of ints, "valid" or "same"
        Zeros on both sides. "same" needs a stride of 1, and puts an odd pixel last.
    dilation : int or pair of ints
        The step between taps.
    groups : int
        Splits the channels and the filters into this many independent layers.
    eta : float, optional
        Rescales the weight gradient under autodiff; see `adder_conv2d_grad_weight`.
    bits : {None, 16, 2 to 8}
        Fewer bits are faster on a GPU. None is exact, but means 16 on CUDA tensors under autocast. At 16 the
        error stays below 0.5% of the standard deviation of a filter's outputs, and 1% of a gradient. At 2 to
        8, `x` and `weight` are rounded to one grid of ``2**bits`` points, and the input gradient is good to
        a few percent where `x` is not 0.
    x_range : pair of floats, optional
        What that grid covers, besides 0; by default the finite values of `x` in this call.
    out : array, optional
        Receives the result, whose shape and dtype it must have. It may overlap an input.

    Returns
    -------
    array
        Of shape ([batch,] filters, output height, output width); float32 for 16-bit input.

    Examples
    --------
    >>> x, weight = [[[1.0, 2.0], [3.0, 4.0]]], [[[[0.5, 2.0], [5.0, 1.0]]]]
    >>> cupyops.adder_conv2d(x, weight)
    array([[[-5.5]]])
    """
    settings = adder_settings(2, stride, padding, dilation, groups, eta, bits, x_range, x)
    return call(ADDER, (x, weight, bias), settings, out)


def adder_conv2d_fused(
    x: Any,
    weight: Any,
    scale: Any,
    shift: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    residual: Any = None,
    relu: bool = True,
    bits: int | None = None,
    x_range: Sequence[float] | None = None,
    out: Any = None,
) -> Any:
    """``relu(scale * adder_conv2d(x, weight) + shift + residual)`` in one pass, for inference.

    A BatchNorm cannot be folded into an adder's weights, but it can into `scale` and `shift`. There is no
    gradient.

    Parameters
    ----------
    x, weight, stride, padding, dilation, groups, bits, x_range, out
        As for `adder_conv2d`.
    scale, shift : array
        Of shape (filters,). Keep them in float32: the shift cancels the adder's large mean.
    residual : array, optional
        Of the result's shape.
    relu : bool
        Whether negative results become 0.

    Returns
    -------
    array
        Of the shape that `adder_conv2d` gives, and the float type of `x`, rounded once.

    Examples
    --------
    >>> x, weight = [[[1.0, 2.0], [3.0, 4.0]]], [[[[0.5, 2.0], [5.0, 1.0]]]]
    >>> cupyops.adder_conv2d_fused(x, weight, [2.0], [12.0])
    array([[[1.]]])
    """
    settings = FusedSettings.of(
        adder_settings(2, stride, padding, dilation, groups, None, bits, x_range, x), relu
    )
    return call(ADDER_FUSED, (x, weight, scale, shift, residual, None), settings, out)


def adder_conv2d_grad_input(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    bits: int | None = None,
    x_range: Sequence[float] | None = None,
    out: Any = None,
) -> Any:
    """AdderNet's input gradient, ``sum grad_output * clip(weight - x, -1, 1)``.

    This is the paper's surrogate, not the derivative: finite differences cannot check it.

    Parameters
    ----------
    grad_output : array or scalar
        The gradient with respect to the result of `adder_conv2d`, of that result's shape.
    x, weight, stride, padding, dilation, groups, bits, x_range, out
        As for `adder_conv2d`.

    Returns
    -------
    array
        Like `x`.

    Examples
    --------
    >>> x, weight = [[[1.0, 2.0], [3.0, 4.0]]], [[[[0.5, 2.0], [5.0, 1.0]]]]
    >>> cupyops.adder_conv2d_grad_input(1.0, x, weight)
    array([[[-0.5,  0. ],
            [ 1. , -1. ]]])
    """
    settings = adder_settings(2, stride, padding, dilation, groups, None, bits, x_range, x)
    return call(ADDER_GRAD_INPUT, (grad_output, x, weight), settings, out)


def adder_conv2d_grad_weight(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    eta: float | None = None,
    bits: int | None = None,
    x_range: Sequence[float] | None = None,
    out: Any = None,
) -> Any:
    """AdderNet's weight gradient, ``G = sum grad_output * (x - weight)``.

    This is the paper's surrogate, not the derivative: finite differences cannot check it.

    Parameters
    ----------
    grad_output : array or scalar
        The gradient with respect to the result of `adder_conv2d`, of that result's shape.
    x, weight, stride, padding, dilation, groups, bits, x_range, out
        As for `adder_conv2d`.
    eta : float, optional
        Rescales G to ``eta * sqrt(G.size) * G / max(norm(G), 1e-12)``. The published recipe uses 0.2.

    Returns
    -------
    array
        Like `weight`.

    Examples
    --------
    >>> x, weight = [[[1.0, 2.0], [3.0, 4.0]]], [[[[0.5, 2.0], [5.0, 1.0]]]]
    >>> cupyops.adder_conv2d_grad_weight(1.0, x, weight)
    array([[[[ 0.5,  0. ],
             [-2. ,  3. ]]]])
    """
    settings = adder_settings(2, stride, padding, dilation, groups, eta, bits, x_range, x)
    return call(ADDER_GRAD_WEIGHT, (grad_output, x, weight), settings, out)


def adder_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    eta: float | None = None,
    bits: int | None = None,
    x_range: Sequence[float] | None = None,
    out: Any = None,
) -> Any:
    """`adder_conv2d` in one dimension, with the same parameters.

    `x` has shape ([batch,] channels, length), and `weight` (filters, channels / groups, kernel length).

    Examples
    --------
    >>> cupyops.adder_conv1d([[1.0, 2.0, 4.0]], [[[1.0, 3.0]]])
    array([[-1., -2.]])
    """
    settings = adder_settings(1, stride, padding, dilation, groups, eta, bits, x_range, x)
    return call(ADDER, (x, weight, bias), settings, out)


def adder_conv1d_grad_input(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    bits: int | None = None,
    x_range: Sequence[float] | None = None,
    out: Any = None,
) -> Any:
    """`adder_conv2d_grad_input` for `adder_conv1d`, with the same parameters.

    Examples
    --------
    >>> cupyops.adder_conv1d_grad_input(1.0, [[1.0, 2.0, 4.0]], [[[1.0, 3.0]]])
    array([[ 0.,  0., -1.]])
    """
    settings = adder_settings(1, stride, padding, dilation, groups, None, bits, x_range, x)
    return call(ADDER_GRAD_INPUT, (grad_output, x, weight), settings, out)


def adder_conv1d_grad_weight(
    grad_output: Any,
    x: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    eta: float | None = None,
    bits: int | None = None,
    x_range: Sequence[float] | None = None,
    out: Any = None,
) -> Any:
    """`adder_conv2d_grad_weight` for `adder_conv1d`, with the same parameters.

    Examples
    --------
    >>> cupyops.adder_conv1d_grad_weight(1.0, [[1.0, 2.0, 4.0]], [[[1.0, 3.0]]])
    array([[[1., 0.]]])
    """
    settings = adder_settings(1, stride, padding, dilation, groups, eta, bits, x_range, x)
    return call(ADDER_GRAD_WEIGHT, (grad_output, x, weight), settings, out)
