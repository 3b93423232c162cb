"""What is summed: a type of cuda/l1/arithmetic.cuh, with one of cuda/l1/epilogues.cuh."""

from typing import NamedTuple

from cupyops._arrays import Array
from cupyops._plan.gpu import Gpu
from cupyops._plan.launches import template


class Formula(NamedTuple):
    arithmetic: str  # a template of the type to compute in
    instructions: int  # for a term, besides any clip
    epilogue: str = "Unchanged"
    clips: bool = False
    anchored: bool = False  # a term reads the extra array, which has the result's shape
    more: tuple[Array, ...] = ()  # the arguments of the epilogue's constructor

    def term_instructions(self, gpu: Gpu) -> int:
        return self.instructions + self.clips * gpu.tuning.clip_instructions

    def gated(self, gate: Array) -> "Formula":
        return self._replace(epilogue=template("Gated", self.epilogue), more=(gate, *self.more))

    def kernel_name(self, kernel: str, policy: str, dtype: str, arrays: str) -> str:
        arithmetic = template(self.arithmetic, dtype)
        return template(kernel, policy, arithmetic, self.epilogue, arrays, *(a.dtype for a in self.more))


DISTANCE = Formula("AbsoluteDifference", 2, "Biased<1>")
DISTANCE_GRADIENT = Formula("SignOfDifference", 3, clips=True, anchored=True)
ADDER = Formula("AbsoluteDifference", 2, "Biased<-1>")
ADDER_GRADIENT = Formula("ClippedDifference", 2, clips=True, anchored=True)
