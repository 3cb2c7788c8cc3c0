"""Finding a request by its id, and an endpoint's last hour, at 100,000 rows and at 10 million."""

import random
import statistics
from functools import partial
from hashlib import md5

from sqlalchemy import text

from benchmarks.measuring import show, timed
from slipway.accounts.rights import Rights
from slipway.ledger.database import Ledger
from slipway.ledger.serving import requests
from slipway.serving.requests import RequestFilters
from slipway.submission.model import Policy
from slipway_sandbox import servers
from slipway_sandbox.installer import install_servers
from tests.support.ledger import PORTAL, admit, change_endpoint, deploy
from tests.support.server_fixtures import new_database, running_alone

# Over six days, at five endpoints. One in 97 has failed.
FILL = """
INSERT INTO slipway_requests (
    id, answer_id, at, owner, endpoint, submission_id, status, seconds, input_tokens, output_tokens)
SELECT 'req_' || md5(n::text), md5(n::text) || md5(n::text), now() - (1 - n::float / :count) * interval '6 days',
    :owner, 'e' || mod(n, 5), 'chat', CASE WHEN mod(n, 97) = 0 THEN 503 ELSE 200 END, 1, 100, 100
FROM generate_series(1, :count) AS n
"""
COUNTS = (100_000, 10_000_000)
OWNER = Rights(PORTAL, frozenset([PORTAL]), is_admin=False, manages_all=False)


def measure(scratch):
    install_servers()
    with running_alone(servers.postgres, scratch / "postgres") as home:
        ledgers = {count: filled(Ledger(new_database(home)), count) for count in COUNTS}
        for name, look in {
            "a request's id": lambda ledger, digest: requests.find(ledger, f"req_{digest}", OWNER),
            "an answer's id": lambda ledger, digest: requests.find(ledger, f"chatcmpl-{digest * 2}", OWNER),
            "an endpoint's last hour": partial(listed, endpoint="e1", since="1h"),
            "its failures that week": partial(listed, endpoint="e1", failed=True),
            "an owner's latest": listed,
        }.items():
            rounds = [
                [timed(partial(look, ledger, some_digest(count))) for count, ledger in ledgers.items()]
                for _ in range(200)
            ]
            few, many = map(statistics.median, zip(*rounds, strict=True))
            detail = f"{1000 * many:.1f} ms against {1000 * few:.1f}"
            show(f"10 million rows over 100,000: {name}", many / few, detail, at_most=2)
        with ledgers[COUNTS[-1]].reading() as db:
            size = db.scalar(text("SELECT pg_total_relation_size('slipway_requests')"))
        show("10 million rows with their indexes, GB", size / 1e9)


def some_digest(count):
    return md5(str(random.randint(1, count)).encode()).hexdigest()


def listed(ledger, _digest, **filters):
    assert len(requests.list_requests(ledger, RequestFilters(**filters), OWNER)) == 100


def filled(ledger, count):
    ledger.migrate(Policy())
    deploy(ledger, admit(ledger, submission_id="chat"))
    change_endpoint(ledger, "promote", "e1", "chat")
    with ledger.engine.begin() as db:
        db.execute(text("UPDATE slipway_endpoints SET created_at = now() - interval '7 days'"))
        # Making the indexes afterwards is several times as quick.
        made = (
            "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = 'slipway_requests' AND indexname !~ '_pkey$'"
        )
        indexes = db.execute(text(made)).all()
        db.execute(text("ALTER TABLE slipway_requests DROP CONSTRAINT slipway_requests_id_key"))
        db.execute(text(f"DROP INDEX IF EXISTS {', '.join(name for name, _ in indexes)}"))
        db.execute(text(FILL), {"count": count, "owner": PORTAL})
        for _, definition in indexes:
            db.execute(text(definition))
        db.execute(text("ANALYZE"))
    return ledger
