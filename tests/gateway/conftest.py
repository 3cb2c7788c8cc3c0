import pytest

from tests.support.gateway import Door
from tests.support.ledger import admit, change_endpoint, deploy


@pytest.fixture
def door(ledger):
    """One gateway pod. `one` and `two` are deployed, with no replicas yet, and the endpoint `chat` points to `one`."""
    for name in ("one", "two"):
        deploy(ledger, admit(ledger, submission_id=name))
    change_endpoint(ledger, "promote", "chat", "one")
    with Door(ledger) as made:
        made.gateway()
        yield made
