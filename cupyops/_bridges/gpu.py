"""A checked call, planned and compiled for one GPU. Importing this needs CuPy."""

from collections.abc import Sequence

from cupyops._arrays import Array, Operand
from cupyops._kernels.planning import Hazards, make_plan
from cupyops._operator import Operator, Settings
from cupyops._runtime import compiler
from cupyops._runtime.program import Program


class GpuProgram(Program):
    def __init__(
        self,
        operator: Operator,
        operands: Sequence[Operand],
        settings: Settings,
        results: Sequence[Array],
        device: int,
        through_temporary: bool = False,
    ) -> None:
        gpu = compiler.describe_gpu(device)
        super().__init__(make_plan(operator, operands, settings, results, gpu, through_temporary), device)
        self.hazards = Hazards(operator, operands, results[0])
