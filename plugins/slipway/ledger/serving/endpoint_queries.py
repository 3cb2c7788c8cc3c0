"""Reads endpoints: where each points, and its history."""

from sqlalchemy import ColumnElement, Select, select
from sqlalchemy.orm import Session, load_only

from slipway.ledger.database import Ledger
from slipway.ledger.runs.tickets import require_found
from slipway.ledger.serving import canary_queries, thumbs
from slipway.ledger.tables import CanaryRow, EndpointChangeRow, EndpointRow, RunRow, SubmissionRow, TargetRow
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import Endpoint, EndpointAction, EndpointChange, EndpointDetail

_HISTORY = 100


def pointing_to(db: Session, submission_id: str) -> list[EndpointRow]:
    query = select(EndpointRow).join(TargetRow).where(TargetRow.submission_id == submission_id)
    return list(db.scalars(query.order_by(EndpointRow.name)))


def weights_of(db: Session, name: str) -> dict[str, int]:
    """The heaviest first."""
    return all_weights(db, TargetRow.name == name).get(name, {})


def all_weights(db: Session, *chosen: ColumnElement[bool]) -> dict[str, dict[str, int]]:
    query = select(TargetRow.name, TargetRow.submission_id, TargetRow.weight).where(*chosen)
    weights: dict[str, dict[str, int]] = {}
    for name, target, weight in db.execute(query.order_by(TargetRow.weight.desc(), TargetRow.submission_id)):
        weights.setdefault(name, {})[target] = weight
    return weights


def incumbent_of(db: Session, name: str, candidate: str) -> str | None:
    """None if the endpoint has nothing serving to compare with."""
    incumbent = endpoint.submission_id if (endpoint := db.get(EndpointRow, name)) else None
    return incumbent if incumbent and incumbent != candidate and require_found(db, incumbent).should_serve else None


def running_canary(db: Session, name: str) -> CanaryRow | None:
    return db.scalar(select(CanaryRow).filter_by(name=name, state=CanaryState.RUNNING))


def list_endpoints(ledger: Ledger) -> list[Endpoint]:
    with ledger.reading() as db:
        weights, found = all_weights(db), db.execute(_with_submissions().order_by(EndpointRow.name))
        ended = _ended_targets(db)
        return [_describe(endpoint, row, weights[endpoint.name], ended) for endpoint, row in found]


def endpoint_detail(ledger: Ledger, name: str) -> EndpointDetail | None:
    changes = select(EndpointChangeRow, RunRow, CanaryRow.run).join(RunRow, RunRow.id == EndpointChangeRow.run)
    changes = changes.outerjoin(CanaryRow, CanaryRow.run == RunRow.id).where(EndpointChangeRow.name == name)
    with ledger.reading() as db:
        if not (found := db.execute(_with_submissions().where(EndpointRow.name == name)).first()):
            return None
        latest = db.execute(changes.order_by(EndpointChangeRow.id.desc()).limit(_HISTORY))
        history = tuple(_change(change, run, had_canary=bool(canary)) for change, run, canary in latest)
        return EndpointDetail(
            **dict(_describe(found[0], found[1], weights_of(db, name), _ended_targets(db))),
            history=history,
            canary=canary_queries.latest(db, name),
            thumbs=thumbs.of_endpoint(db, name),
        )


def _change(change: EndpointChangeRow, run: RunRow, *, had_canary: bool) -> EndpointChange:
    """A canary's end is recorded under the run that began it, but nobody chose it."""
    is_automatic = run.for_arena or (had_canary and change.action in (EndpointAction.PROMOTE, EndpointAction.UNDO))
    by = {
        "by": f"{run.dag_id}/{run.run_id}",
        "user": None if is_automatic else run.user_name,
        "automatic": is_automatic,
    }
    return EndpointChange.model_validate(vars(change) | by)


def _ended_targets(db: Session) -> set[str]:
    return set(db.scalars(select(TargetRow.submission_id).join(SubmissionRow).where(~SubmissionRow.should_serve)))


def _with_submissions() -> Select[EndpointRow, SubmissionRow]:
    columns = load_only(SubmissionRow.status, SubmissionRow.closing)
    on = SubmissionRow.id == EndpointRow.submission_id
    return select(EndpointRow, SubmissionRow).join(SubmissionRow, on).options(columns)


def _describe(endpoint: EndpointRow, row: SubmissionRow, weights: dict[str, int], ended: set[str]) -> Endpoint:
    is_applied = endpoint.applied_generation == endpoint.generation
    return Endpoint(
        name=endpoint.name,
        url=endpoint.url,
        submission_id=str(endpoint.submission_id),
        previous=endpoint.previous,
        serving=is_applied and row.is_serving,
        weights=weights,
        open=endpoint.is_open,
        owner=endpoint.owner,
        evals=endpoint.evals,
        keeps_text=endpoint.text,
        ended=tuple(name for name in weights if name in ended),
    )
