"""The step that judges every arena."""

import logging
from functools import partial

from slipway.core.dags import ENDPOINT_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.arenas import arena_queries, verdicts
from slipway.ledger.submissions.transitions import Actor
from slipway.ledger.tables import Closing
from slipway.provider.run import Run
from slipway.provider.steps.teardown import despite_failures, end_unasked
from slipway.provider.triggering import trigger

log = logging.getLogger(__name__)


def judge(run: Run) -> list[str]:
    """Rates the members, retires and deactivates those that have lost, and starts a clear winner's canary."""
    done, to_deactivate = [], []
    for arena in arena_queries.list_arenas(run.ledger):
        verdict = verdicts.judge(run.ledger, arena.name, run.settings)
        done += [f"retired {each.member} from {arena.name}: {each.reason}" for each in verdict.retired]
        to_deactivate += verdict.to_deactivate
        if verdict.canary:
            run_id, request = verdict.canary
            trigger(run, ENDPOINT_DAG, run_id, request.as_conf())
            done.append(f"sent {request.submission_id} to {request.endpoint} as a canary")
    for line in done:
        log.info("It %s", line)
    verdicts.forget_closed_votes(run.ledger)
    cause = SlipwayError(Code.CANCELLED, "It was retired from its arena.", "Redeploy it if it is wanted.")
    despite_failures(partial(end_unasked, run, row, Closing.DEACTIVATION, cause, Actor.JUDGE) for row in to_deactivate)
    return done + [f"deactivated {row.id}" for row in to_deactivate]
