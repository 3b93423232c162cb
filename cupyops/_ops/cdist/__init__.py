"""L1 distances between the rows of two matrices."""

from typing import Any

from cupyops._bridges import call
from cupyops._operator import NO_SETTINGS
from cupyops._ops.cdist.operators import CDIST, CDIST_GRAD
from cupyops._ops.cdist.plan import Side


def l1_cdist(a: Any, b: Any, *, out: Any = None) -> Any:
    """The L1 distance between each row of `a` and each row of `b`, ``sum |a[p] - b[r]|``.

    Parameters
    ----------
    a, b : array
        Of shapes (..., P, K) and (..., R, K). The leading axes broadcast.
    out : array, optional
        Receives the result, whose shape and dtype it must have. It may overlap an input.

    Returns
    -------
    array
        Of shape (..., P, R); float32 for 16-bit input.

    Examples
    --------
    >>> cupyops.l1_cdist([[0.0, 0.0], [1.0, 2.0]], [[1.0, 1.0]])
    array([[2.],
           [1.]])
    """
    return call(CDIST, (a, b), NO_SETTINGS, out)


def l1_cdist_grad(grad_output: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The gradients of `l1_cdist`: sums of ``grad_output * sign(a[p] - b[r])``, negated for `b`.

    A tie counts 0.

    Parameters
    ----------
    grad_output : array or scalar
        The gradient with respect to the result of `l1_cdist`, of that result's shape.
    a, b
        As for `l1_cdist`.

    Returns
    -------
    grad_a, grad_b : array
        Like `a` and `b`, each summed over the axes along which its array was broadcast.

    Examples
    --------
    >>> grad_a, grad_b = cupyops.l1_cdist_grad(1.0, [[0.0, 0.0], [1.0, 2.0]], [[1.0, 1.0]])
    >>> grad_a
    array([[-1., -1.],
           [ 0.,  1.]])
    >>> grad_b
    array([[1., 0.]])
    """
    return call(CDIST_GRAD, (grad_output, a, b), Side(of_b=False)), call(
        CDIST_GRAD, (grad_output, a, b), Side(of_b=True)
    )
