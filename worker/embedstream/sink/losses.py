"""Describes a loss that stops a sink, and the fix that `sink`, `check` and `verify` suggest. No I/O."""

from typing import NamedTuple

from embedstream.messages.manifest import BACKFILL_NEEDS_INPUT

# With --skip-unchanged, a worker would publish nothing for a document that is sent again as it was.
WITHOUT_SKIPPING = (
    "(if the workers run with --skip-unchanged, first replace it with --track-documents; give `up` "
    "--no-skip-unchanged)"
)
BACKFILL = (
    "Backfill to a new --output and --collection, with a new --group if you set one. " + BACKFILL_NEEDS_INPUT
)
_REPAIR = "Run `embedstream verify --repair`, which makes the store equal to the output."


class Loss(NamedTuple):
    clause: str  # what was lost
    # The fix, in whole sentences. If this is empty, `advice` suggests a repair for a complete output, and a
    # backfill for an incomplete one.
    cure: str = ""

    def advice(self, *, is_output_complete: bool) -> str:
        cure = self.cure or (_REPAIR if is_output_complete else BACKFILL)
        if "--allow-incomplete" in cure:
            return cure
        return f"{cure} Or, to accept the loss, run the sink once with --allow-incomplete."
