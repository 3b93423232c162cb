"""What planning does alike for every operator: numbering the buffers, and an `out` that overlaps an input."""

from collections.abc import Sequence

from cupyops._arrays import Array, Operand, like
from cupyops._kernels.pointwise import copy
from cupyops._operator import Operator, Settings
from cupyops._plan.gpu import Gpu
from cupyops._plan.launches import Plan, Planner


def make_plan(
    operator: Operator,
    operands: Sequence[Operand],
    settings: Settings,
    results: Sequence[Array],
    gpu: Gpu,
    through_temporary: bool = False,
) -> Plan:
    inputs = [a._replace(buffer=i) if isinstance(a, Array) else a for i, a in enumerate(operands)]
    outputs = [result._replace(buffer=i) for i, result in enumerate(results, len(inputs))]
    planner = Planner(gpu, len(inputs) + len(outputs))
    if through_temporary:
        (out,) = outputs
        temporary = planner.temporary(like(out, out.dtype))
        operator.plan(planner, temporary, *inputs, settings)
        copy(planner, out, temporary)
    elif any(result.size for result in results):
        operator.plan(planner, *outputs, *inputs, settings)
    return planner.finish()


class Hazards:
    """The distances between `out` and each input at which a write would change what is yet to be read."""

    def __init__(self, operator: Operator, operands: Sequence[Operand], out: Array) -> None:
        out_low, out_high = (offset * out.itemsize for offset in out.span)
        self._inputs = []
        for index, operand in enumerate(operands):
            if isinstance(operand, Array) and operand.size and out.size:
                low, high = (offset * operand.itemsize for offset in operand.span)
                in_place = (
                    operator.pointwise and operand.itemsize == out.itemsize and operand.has_layout_of(out)
                )
                self._inputs.append((index, range(low - out_high + 1, high - out_low), in_place))

    def found(self, pointers: Sequence[int]) -> bool:
        """Whether there is one, given the addresses of the inputs and then of `out`."""
        for index, overlapping, in_place in self._inputs:
            distance = pointers[-1] - pointers[index]
            if distance in overlapping and not (in_place and distance == 0):
                return True
        return False
