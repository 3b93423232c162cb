"""The obvious array expressions, for `xp` = numpy, cupy or jax.numpy."""

from typing import Any

ALPHA, BETA, K = 1e-4, 0.75, 1.0  # lrn's defaults


def _window_sum(xp: Any, x: Any, size: int) -> Any:
    padded = xp.pad(x, [(0, 0), (size // 2, size // 2), (0, 0), (0, 0)])  # odd sizes only
    first, *rest = (padded[:, i : i + x.shape[1]] for i in range(size))
    return sum(rest, first)


def lrn(xp: Any, x: Any, size: int) -> Any:
    return x * (K + ALPHA / size * _window_sum(xp, x * x, size)) ** -BETA


def lrn_grad(xp: Any, grad_output: Any, x: Any, size: int) -> Any:
    base = K + ALPHA / size * _window_sum(xp, x * x, size)
    direct = grad_output * base**-BETA
    return direct - 2 * ALPHA / size * BETA * x * _window_sum(xp, direct * x / base, size)


def logsigmoid(xp: Any, x: Any) -> Any:
    return xp.minimum(x, 0) - xp.log1p(xp.exp(-xp.abs(x)))


def logsigmoid_grad(xp: Any, grad_output: Any, x: Any) -> Any:
    return grad_output / (1 + xp.exp(x))


def smooth_l1_loss(xp: Any, x: Any, target: Any, reduction: str) -> Any:
    distance = xp.abs(x - target)
    terms = xp.where(distance < 1, 0.5 * distance * distance, distance - 0.5)
    return terms if reduction == "none" else getattr(terms, reduction)()


def smooth_l1_loss_grad(xp: Any, grad_output: Any, x: Any, target: Any, reduction: str) -> Any:
    return xp.clip(x - target, -1, 1) * (grad_output / x.size if reduction == "mean" else grad_output)


def smooth_l1_loss_and_grad(xp: Any, x: Any, target: Any, reduction: str) -> Any:
    return smooth_l1_loss(xp, x, target, reduction), smooth_l1_loss_grad(xp, 1.0, x, target, reduction)
