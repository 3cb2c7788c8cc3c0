"""A limit on the sum of a repo's headers, which are each parsed into many times their size."""

import threading

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import format_size

# The largest published models, with over 100,000 tensors, have about 20 MB.
MAX_TOTAL_HEADER_BYTES = 32_000_000


class HeaderBudget:
    def __init__(self, repo: str) -> None:
        self._repo, self._spent, self._lock = repo, 0, threading.Lock()

    def spend(self, header_bytes: int) -> None:
        """Call it before the header is parsed. Safe to call from several threads."""
        with self._lock:
            self._spent += header_bytes
            if self._spent > MAX_TOTAL_HEADER_BYTES:
                limit = format_size(MAX_TOTAL_HEADER_BYTES)
                message = f"The headers of the weight files in {self._repo} have more than {limit} in all."
                raise SlipwayError(Code.TOO_LARGE, message, "Save the model again, without extra tensors or metadata.")
