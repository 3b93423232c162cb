"""The operators as array expressions for a compiler to fuse, with `xp` = jax.numpy or torch."""

from typing import Any

BETA, K = 0.75, 1.0  # lrn's defaults


def _window_sum(xp: Any, x: Any, size: int) -> Any:
    half = size // 2  # odd sizes only
    if xp.__name__ == "torch":
        padded = xp.nn.functional.pad(x, (0, 0, 0, 0, half, half))
    else:
        padded = xp.pad(x, [(0, 0), (half, half), (0, 0), (0, 0)])
    first, *rest = (padded[:, i : i + x.shape[1]] for i in range(size))
    return sum(rest, first)


def lrn(xp: Any, x: Any, size: int, alpha: float) -> Any:
    return x * (K + alpha / size * _window_sum(xp, x * x, size)) ** -BETA


def logsigmoid(xp: Any, x: Any) -> Any:
    return xp.minimum(x, 0) - xp.log1p(xp.exp(-xp.abs(x)))


def smooth_l1_loss(xp: Any, x: Any, target: Any, reduction: str) -> Any:
    distance = xp.abs(x - target)
    terms = xp.where(distance < 1, 0.5 * distance * distance, distance - 0.5)
    return terms if reduction == "none" else getattr(terms, reduction)()


def smooth_l1_loss_and_grad(xp: Any, x: Any, target: Any, reduction: str) -> Any:
    grad = xp.clip(x - target, -1, 1) * (1 / x.size if reduction == "mean" else 1)
    return smooth_l1_loss(xp, x, target, reduction), grad


def l1_cdist(xp: Any, a: Any, b: Any) -> Any:
    return xp.abs(a[:, None] - b).sum(-1)


def l1_cdist_grad(xp: Any, grad_output: Any, a: Any, b: Any) -> Any:
    def first(grad: Any, a: Any, b: Any) -> Any:
        return (grad[:, :, None] * xp.sign(a[:, None] - b)).sum(1)

    # Sums that shared their terms would tempt the compiler to store them.
    return first(grad_output, a, b), first(grad_output.T, b, a)
