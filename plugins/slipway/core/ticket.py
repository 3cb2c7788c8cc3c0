"""Proof that a run is the one that may act on a submission."""

from slipway.core.frozen import Frozen


class Ticket(Frozen):
    run: int
    """The run's row in the ledger."""
    run_id: str
    submission_id: str | None = None
    attempt: int = 0
