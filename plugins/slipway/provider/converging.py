"""Brings an object in the cluster into line with the ledger, while other runs may be doing the same."""

from collections.abc import Callable

from slipway.cluster.api import ClusterError

_ROUNDS = 20


def converge(is_done: Callable[[], bool], name: str) -> None:
    """`is_done` reads the object, then the ledger, and writes if they differ. It is true if they did not.

    In that order, a write that is based on an older ledger conflicts with any newer one.
    """
    for _ in range(_ROUNDS):
        try:
            if is_done():
                return
        except ClusterError as error:
            if error.status not in (404, 409):
                raise
    raise ClusterError(None, f"{name} kept changing while Slipway tried to set it.")
