"""A report's time, with 1,000 past pods and stays on its shared service and with 100,000."""

import statistics

from sqlalchemy import text

from benchmarks.measuring import show, timed
from slipway.ledger import reports
from slipway.ledger.accounts import billing
from slipway.ledger.database import Ledger
from slipway.ledger.serving.fleet_queries import running_services
from slipway_sandbox import servers
from slipway_sandbox.installer import install_servers
from tests.support.ledger import SETTINGS, admit, deploy
from tests.support.server_fixtures import new_database, running_alone

# The service has woken, and the neighbour has been scaled, every five minutes until now.
FILL = """
UPDATE slipway_stays SET began_at = now() - {count} * interval '5 min' WHERE submission_id = 'member';
CREATE TEMPORARY TABLE past AS SELECT n, now() - n * interval '5 min' AS at FROM generate_series(1, {count}) AS n;
INSERT INTO slipway_pods (uid, submission_id, is_shared, role, gpus, started_at, seen_at, ended_at, is_billed)
SELECT n, name, true, 'predictor', 1, at, at, at + interval '4 min', false FROM past, slipway_services;
INSERT INTO slipway_stays (service_name, submission_id, min_replicas, max_replicas, began_at, ended_at)
SELECT name, 'neighbour', 1, 1 + mod(n, 2), at, at + interval '5 min' FROM past, slipway_services;
"""


def measure(scratch):
    install_servers()
    with running_alone(servers.postgres, scratch / "postgres") as postgres:
        few, many = (time_reads(Ledger(new_database(postgres)), count) for count in (1000, 100_000))
    for name, seconds in many.items():
        show(
            f"at 100,000 over 1,000: {name}",
            seconds / few[name],
            f"{seconds * 1e3:.1f} against {few[name] * 1e3:.1f} ms",
            at_most=2,
        )


def time_reads(ledger, count):
    ledger.migrate(SETTINGS)
    for name in ("member", "neighbour"):
        deploy(ledger, admit(ledger, submission_id=name, placement="shared"))
    with ledger.writing() as db:
        db.connection().exec_driver_sql(FILL.format(count=count))
    show(f"one sweep that stores all {count:,}, s", timed(lambda: billing.store_charges(ledger, SETTINGS)))
    with ledger.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        db.execute(text("VACUUM ANALYZE"))
    reads = {
        "the member's report": lambda: reports.submission_report(ledger, "member"),
        "the neighbour's report": lambda: reports.submission_report(ledger, "neighbour"),
        "the list of services": lambda: running_services(ledger),
    }
    return {name: statistics.median(timed(read) for _ in range(50)) for name, read in reads.items()}
