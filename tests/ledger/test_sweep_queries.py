from datetime import UTC, datetime

from slipway.ledger import sweep_queries
from slipway.ledger.serving import sightings
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import now
from slipway.serving.service import Health
from tests.support.ledger import admit, claim, deploy, withdraw

DOWN = Health(ready=False, reason="No pod is ready.", at=datetime(2026, 1, 1, tzinfo=UTC))


def test_a_snapshot_can_ask_about_more_builds_than_postgres_has_parameters(ledger):
    uri = claim(ledger, deploy(ledger, admit(ledger))).uri
    others = [f"s3://slipway-models/slipway/builds/{number}/" for number in range(70_000)]
    assert [build.uri for build in sweep_queries.take_snapshot(ledger, [*others, uri]).builds] == [uri]


def test_recording_health_is_no_update_and_skips_a_submission_that_was_taken_over(ledger):
    kept, taken = (deploy(ledger, admit(ledger)) for _ in range(2))
    seen = [submission_queries.submission_row(ledger, ticket.submission_id) for ticket in (kept, taken)]
    withdraw(ledger, taken)
    sightings.record_services(ledger, [sightings.Sighting(row.service, 0, DOWN) for row in seen], now())
    older = sightings.Sighting(seen[0].service, 1, seen[0].service.health)
    sightings.record_services(ledger, [older], DOWN.at)  # It comes late.
    after = [submission_queries.submission_row(ledger, row.id) for row in seen]
    assert ([row.service.health.ready for row in after], after[0].updated_at) == ([False, True], seen[0].updated_at)
