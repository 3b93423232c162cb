"""A call that is ranked by its distance from the limit of its own arithmetic or memory."""

from ..cases import Call, Work
from ..data import DENSE_LAYOUTS

# An H100 issues 33.4e12 float32 instructions a second, and half as many in float64.
INSTRUCTION_RATE = 33.4e12
# For a term, by the end of the operator's name: exact, at 16 bits and at 8. Under 0.5 are tensor cores.
INSTRUCTIONS = {
    "grad_input": (3, 1, 0.25),
    "grad_weight": (1, 0.1, 0.1),
    "cdist_grad": (4,),
    "": (2, 1, 0.5),
}
CONTENDERS = ("ours", "bits=16", "bits=8")
LARGE_TERMS, LARGE_BYTES = 2e8, 32e6  # below both, a launch weighs as much as the work


def ranked(name: str, work: Work, peers: tuple[str, ...] = (), library: str = "cupy") -> Call:
    """An adder is also timed with fewer bits."""
    operands = work.operands.values()
    double = any(operand.dtype == "float64" for operand in operands)
    counts = next(counts for end, counts in INSTRUCTIONS.items() if work.operator.endswith(end))
    facts = {
        "arithmetic": {
            contender: work.terms * count * (1 + double) / INSTRUCTION_RATE
            for contender, count in zip(CONTENDERS, counts, strict=False)
        },
        "large": all(operand.layout in DENSE_LAYOUTS for operand in operands)
        and (work.terms >= LARGE_TERMS or max(operand.nbytes for operand in operands) >= LARGE_BYTES),
    }
    if work.operator.startswith("adder") and not double:
        return Call(name, work.as_trained(), peers, bits=(16, 8), library=library, facts=facts)
    return Call(name, work, peers, library=library, facts=facts)
