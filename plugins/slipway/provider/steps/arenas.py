"""The step that judges every arena."""

import logging
from functools import partial

from slipway.core.dags import ENDPOINT_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.arenas import arena_queries, verdicts
from slipway.ledger.submissions.transitions import Actor
from slipway.ledger.tables import Closing, SubmissionRow
from slipway.provider.chores import despite_failures
from slipway.provider.run import Run, trigger
from slipway.provider.steps.teardown import end_unasked
from slipway.serving.endpoints import EndpointRequest

log = logging.getLogger(__name__)


def judge(run: Run) -> list[str]:
    """Rates the members, retires and deactivates those that have lost, and starts a clear winner's canary."""
    done: list[str] = []
    each_arena = (partial(_judge_arena, run, name, done) for name in arena_queries.arenas_in_use(run.ledger))
    despite_failures([*each_arena, partial(verdicts.forget_closed_votes, run.ledger)])
    return done


def _judge_arena(run: Run, name: str, done: list[str]) -> None:
    def note(what: str) -> None:
        log.info("It %s", what)
        done.append(what)

    def promote(run_id: str, request: EndpointRequest) -> None:
        trigger(run, ENDPOINT_DAG, run_id, request.as_conf())
        note(f"sent {request.submission_id} to {request.endpoint} as a canary")

    def deactivate(row: SubmissionRow) -> None:
        cause = SlipwayError(Code.CANCELLED, "It was retired from its arena.", "Redeploy it if it is wanted.")
        end_unasked(run, row, Closing.DEACTIVATION, cause, Actor.JUDGE)
        note(f"deactivated {row.id}")

    verdict = verdicts.judge(run.ledger, name, run.settings)
    for each in verdict.retired:
        note(f"retired {each.member} from {name}: {each.reason}")
    promotions = [partial(promote, *verdict.canary)] if verdict.canary else []
    despite_failures([*promotions, *(partial(deactivate, row) for row in verdict.to_deactivate)])
