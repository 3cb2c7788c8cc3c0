"""Simulated arenas against a fixed number of battles, and the leaderboard as votes pile up."""

import itertools
import statistics
from concurrent.futures import ProcessPoolExecutor

from sqlalchemy import text

from benchmarks.measuring import show, timed
from slipway.ledger.arenas import arena_queries
from slipway.ledger.database import Ledger, add_to
from slipway.ledger.tables import RecordRow
from slipway.submission.model import Policy
from slipway_sandbox import servers
from slipway_sandbox.installer import install_servers
from tests.support.arenas import simulate
from tests.support.ledger import admit, deploy
from tests.support.server_fixtures import new_database, running_alone

ARENAS, FIXED = 500, 10 * 5000 // 2  # Each battle counts for both of its members.
MEMBERS = [f"m{number}" for number in range(10)]
# As if all were from the last day, so that none has been forgotten.
BATTLES = """INSERT INTO slipway_battles SELECT md5(n::text), 'bench', 'm0', 'm1', 'key 1', now(), true
             FROM generate_series(1, :votes) AS n"""


def measure(scratch):
    with ProcessPoolExecutor(2) as pool:
        regrets, battles, covered, wronged = zip(*pool.map(simulate, range(ARENAS)), strict=True)
    share = statistics.fmean(regret <= 10 for regret in regrets)
    show("arenas whose winner is within 10 points of the best, %", 100 * share, f"of {ARENAS}", at_least=95)
    detail = f"mean {statistics.fmean(battles):,.0f}, median {statistics.median(battles):,.0f}, most {max(battles):,}"
    show("battles, over 5,000 for each member", statistics.fmean(battles) / FIXED, detail, at_most=0.5)
    show("intervals that hold the truth, %", 100 * statistics.fmean(covered), at_least=95)
    show("arenas whose best was called worse, %", 100 * statistics.fmean(wronged), at_most=5)
    install_servers()
    with running_alone(servers.postgres, scratch / "postgres") as postgres:
        ledgers = [ledger_with(postgres, votes) for votes in (10_000, 1_000_000)]
        rounds = [
            [timed(lambda each=each: arena_queries.describe(each, "bench")) for each in ledgers] for _ in range(31)
        ]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    detail = f"{1000 * many:.1f} ms against {1000 * few:.1f}"
    show("the leaderboard at 1,000,000 votes, over 10,000", many / few, detail, at_most=2)


def ledger_with(postgres, votes):
    (ledger := Ledger(new_database(postgres))).migrate(Policy())
    for name in MEMBERS:
        deploy(ledger, admit(ledger, submission_id=name, arena="bench"))
    with ledger.writing_own_rows() as db:
        db.execute(text(BATTLES), {"votes": votes})
        for a, b in (pairs := list(itertools.combinations(MEMBERS, 2))):
            each = votes // len(pairs)
            add_to(db, RecordRow, {"arena": "bench", "a": a, "b": b}, a_won=each - each // 3, b_won=each // 3, tied=0)
    return ledger
