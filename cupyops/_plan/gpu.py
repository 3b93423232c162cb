"""What planners know of a GPU."""

from typing import NamedTuple

from cupyops._plan.integers import round_up
from cupyops._plan.tuning import TUNINGS, Tuning

WARP = 32
RESERVED_BYTES = 1024  # of shared memory, for each block


class Gpu(NamedTuple):
    architecture: int  # 90 for sm_90
    multiprocessors: int
    shared_per_block: int  # bytes, after opting in
    shared_per_multiprocessor: int

    @property
    def tuning(self) -> Tuning:
        return TUNINGS[max(listed for listed in TUNINGS if listed <= self.architecture)]

    def most_blocks(self, threads: int) -> int:
        """Of this many threads, on the whole GPU at once."""
        return self.tuning.multiprocessor_threads // threads * self.multiprocessors

    @property
    def staging_bytes(self) -> int:
        """The shared memory that a multiprocessor's blocks should take.

        Copies in flight wait in the L1 cache, which is what shared memory leaves; with too little they stall.
        """
        return self.shared_per_multiprocessor - self.tuning.l1_reserve_bytes

    def resident(self, shared: int, most: int) -> int:
        """The blocks that fit in `staging_bytes`, where registers allow `most`."""
        taken = round_up(shared, 128) + RESERVED_BYTES
        if min(most, self.shared_per_multiprocessor // taken) * taken <= self.staging_bytes:
            return max(1, min(most, self.staging_bytes // taken))
        # Only for so few blocks can a block's size leave the spare memory too small for another.
        spare = self.shared_per_multiprocessor - self.staging_bytes
        return max(1, min(self.staging_bytes // taken, self.staging_bytes // max(spare, 1)))

    def padded(self, shared: int, most: int) -> int:
        """The shared memory to ask for, so that no more blocks than `resident` fit."""
        resident = self.resident(shared, most)
        if resident == most:
            return shared
        return max(shared, self.shared_per_multiprocessor // (resident + 1) - RESERVED_BYTES + 1)
