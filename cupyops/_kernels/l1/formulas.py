"""What is summed: a type of cuda/l1/arithmetic.cuh, with one of cuda/l1/epilogues.cuh."""

from typing import NamedTuple

from cupyops import _dtypes
from cupyops._arrays import Array
from cupyops._plan.gpu import Gpu
from cupyops._plan.launches import template


class Affine(NamedTuple):
    """What follows a fused adder's sums. The arrays are dense, and the residual has the result's strides."""

    scale: Array
    shift: Array
    residual: Array | None
    relu: bool

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.scale, self.shift, *([self.residual] if self.residual else [])

    def of_split(self, splits: int) -> "Affine":
        """A partial result is not yet rectified."""
        return self._replace(relu=self.relu and splits == 1)


class Formula(NamedTuple):
    arithmetic: str  # a template of the type to compute in, if that is a float
    instructions: int  # for a term, besides any clip
    epilogue: str = "Unchanged"
    clips: bool = False
    anchored: bool = False  # a term reads the extra array, which has the result's shape
    more: tuple[Array, ...] = ()  # the arguments of the epilogue's constructor

    def term_instructions(self, gpu: Gpu) -> int:
        return self.instructions + self.clips * gpu.tuning.clip_instructions

    def then(self, affine: Affine) -> "Formula":
        epilogue = template("Affine", affine.relu, *(array.dtype for array in affine.arrays))
        return self._replace(epilogue=epilogue, more=affine.arrays)

    def gated(self, gate: Array) -> "Formula":
        return self._replace(epilogue=template("Gated", self.epilogue), more=(gate, *self.more))

    def kernel_name(self, kernel: str, policy: str, dtype: str, arrays: str) -> str:
        arithmetic = template(self.arithmetic, dtype) if dtype in _dtypes.FLOATS else self.arithmetic
        return template(kernel, policy, arithmetic, self.epilogue, arrays, *(a.dtype for a in self.more))


DISTANCE = Formula("AbsoluteDifference", 2, "Biased<1>")
BYTE_DISTANCE = Formula("ByteDifference", 2)  # one instruction, at half the rate
SIGNED_BYTE_DISTANCE = Formula("SignedByteDifference", 2)
DISTANCE_GRADIENT = Formula("SignOfDifference", 3, clips=True, anchored=True)
ADDER = Formula("AbsoluteDifference", 2, "Biased<-1>")
ADDER_GRADIENT = Formula("ClippedDifference", 2, clips=True, anchored=True)
