"""The cases of the README's table and chart. They are fixed, whoever wins them."""

from collections.abc import Iterator
from typing import NamedTuple

from .cases import Record
from .figures import PEERS, best, digits, ratio
from .peers import kind
from .results import Results, seconds

NETWORK_CASES = {
    "training/resnet20/graph": "ResNet-20 training step, batch 256",
    "training/resnet18/graph": "ResNet-18 training step, batch 64",
    "training/resnet50/graph": "ResNet-50 training step, batch 32",
}
DEPLOYED_CASES = {"deployed/resnet50/batch32": "ResNet-50 inference, batch 32"}
OPERATOR_CASES = {
    "adder/C/forward": "`adder_conv2d`, 64 channels, 3x3",
    "weight-gradient/D": "its exact weight gradient, 256 channels",
    "cdist/l1_cdist/4096x4096x256": "`l1_cdist`, 4096 x 4096 rows of 256",
    "memory/lrn/128x96x55x55-f32": "`lrn`, (128, 96, 55, 55)",
    "memory/logsigmoid/67108864-f32": "`logsigmoid`, 67 million values",
    "memory/smooth_l1_loss+backward/67108864-f32-mean": "`smooth_l1_loss`, scaled, and its backward pass",
}
CASES = NETWORK_CASES | DEPLOYED_CASES | OPERATOR_CASES
FORMS = {"cudnn tf32": "cuDNN in TF32", "cudnn bf16": "cuDNN in bfloat16"}


class Duel(NamedTuple):
    title: str
    ours: float
    theirs: float
    peer: str


def duels(results: Results) -> Iterator[Duel]:
    """Each operator beside its fastest peer."""
    for name, title in OPERATOR_CASES.items():
        if name in results:
            ours, (theirs, peer) = seconds(results[name]), best(results[name], *PEERS)
            if ours and theirs and peer:
                yield Duel(title, ours, theirs, FORMS.get(peer, PEERS[kind(peer)]))


def _milliseconds(record: Record, notes: dict[str, str]) -> str:
    times = {note: digits(ratio(seconds(record, contender), 1e-3)) for contender, note in notes.items()}
    return ", ".join(f"{time} ms {note}" for note, time in times.items() if time)


def rows(results: Results) -> list[dict[str, str]]:
    adders = {"bits=8": "at 8 bits", "autocast": "under autocast", "ours": "exact"}
    cnn = {"cudnn tf32": "as a CNN in TF32", "cudnn bf16": "in bfloat16"}
    fused = {"autocast": "at 8 bits, fused, under autocast"}
    folded = cnn | {"cudnn bf16": "folded, in bfloat16"}
    cells = [
        (title, _milliseconds(results[name], ours), _milliseconds(results[name], theirs))
        for cases, ours, theirs in ((NETWORK_CASES, adders, cnn), (DEPLOYED_CASES, fused, folded))
        for name, title in cases.items()
        if name in results
    ]
    cells += [
        (duel.title, f"{digits(duel.ours * 1e6)} µs", f"{digits(duel.theirs * 1e6)} µs with {duel.peer}")
        for duel in duels(results)
    ]
    return [dict(zip(("GPU time", "cupyops", "beside"), row, strict=True)) for row in cells]
