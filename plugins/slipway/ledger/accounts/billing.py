"""Records how long pods held GPUs, and turns that into charges. Those over an hour old are stored."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta

from sqlalchemy import ColumnElement, delete, func, or_, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.accounts.usage import DRAIN_TIME, Charge, PodLifetime, Span, Stay, divide, joined, seconds_by_day
from slipway.ledger.database import BATCH, Ledger, add_to, is_any
from slipway.ledger.tables import CallRow, ChargeRow, PodRow, ServiceRow, StayRow, SubmissionRow, now
from slipway.settings import Settings

_FINAL_AFTER = timedelta(hours=1)
"""By then a pod's end has been corrected, and the gateway has written its calls."""
_AT_A_TIME = timedelta(days=1)
"""So that a backlog does not hold the writers' lock for long."""
_LONGEST_DRAIN = timedelta(minutes=2)
DailyKey = tuple[str, date, str, str]
"""The key of a `ChargeRow`."""
# A pod that was seen this recently is billed well enough by a guess.
_WATCHED = timedelta(seconds=5)


def recent_charges(db: Session, settings: Settings, *chosen: ColumnElement[bool]) -> list[Charge]:
    """Of the chosen pods, what is not in the table of charges yet."""
    pods, at = db.scalars(select(PodRow).where(~PodRow.is_billed, *chosen)), now()
    return list(_charges(db, [(pod, pod.ended_at or at) for pod in pods], settings))


def daily_totals(charges: Iterable[Charge]) -> dict[DailyKey, tuple[float, float]]:
    """The seconds, and the unshared seconds."""
    totals: dict[DailyKey, tuple[float, float]] = {}
    for charge in charges:
        for day, seconds in seconds_by_day(charge.span):
            paid, unshared = totals.get(key := (charge.submission_id, day, charge.developer or "", charge.role), (0, 0))
            totals[key] = paid + charge.gpus * charge.share * seconds, unshared + charge.gpus * seconds
    return totals


def store_charges(ledger: Ledger, settings: Settings) -> None:
    until = now() - _FINAL_AFTER
    with ledger.reading() as db:
        earliest = func.min(func.coalesce(PodRow.billed_until, PodRow.started_at))
        due = db.execute(
            select(PodRow.submission_id, earliest).where(~PodRow.is_billed).group_by(PodRow.submission_id)
        ).all()
    for name, stored_until in due:
        while stored_until < until:
            stored_until = min(until, stored_until + _AT_A_TIME)
            own = (
                select(PodRow).filter_by(submission_id=name).where(~PodRow.is_billed, PodRow.started_at < stored_until)
            )
            with ledger.writing() as db:
                _store(db, [(pod, min(stored_until, pod.ended_at or pod.seen_at)) for pod in db.scalars(own)], settings)
    with ledger.writing_own_rows() as db:
        db.execute(delete(CallRow).where(CallRow.last_at < until - timedelta(seconds=settings.idle_s) - DRAIN_TIME))


def change_payer(db: Session, submission_id: str, developer: str | None, settings: Settings) -> None:
    """Its own pods' time so far stays on the old payer's bill."""
    pods = db.scalars(select(PodRow).filter_by(submission_id=submission_id).where(~PodRow.is_billed)).all()
    _store(db, [(pod, pod.ended_at or now()) for pod in pods], settings)
    for pod in pods:
        pod.developer_uid = developer


def _store(db: Session, pods: Sequence[tuple[PodRow, datetime]], settings: Settings) -> None:
    for key, (paid, unshared) in daily_totals(_charges(db, pods, settings)).items():
        line = dict(zip(("submission_id", "day", "developer_uid", "role"), key, strict=True))
        add_to(db, ChargeRow, line, seconds=paid, unshared_seconds=unshared)
    for pod, until in pods:
        pod.billed_until, pod.is_billed = max(until, pod.billed_until or pod.started_at), until == pod.ended_at


def _charges(db: Session, pods: Sequence[tuple[PodRow, datetime]], settings: Settings) -> Iterator[Charge]:
    """Each pod comes with the time up to which it is to be charged."""
    shared = defaultdict(list)
    for pod, until in pods:
        if (span := Span(pod.billed_until or pod.started_at, until)).start >= until:
            continue
        if pod.is_shared:
            shared[pod.submission_id].append((span, pod.gpus))
        else:
            yield Charge(pod.submission_id, pod.developer_uid, pod.role, span, pod.gpus, 1)
    for service, own in shared.items():
        whole = Span(min(span.start for span, _ in own), max(span.end for span, _ in own))
        stays = _stays(db, service, whole)
        yield from divide(own, stays, _in_use(db, {each.submission_id for each in stays}, settings))


def _stays(db: Session, service: str, during: Span) -> list[Stay]:
    row = StayRow
    asked = row.submission_id, row.developer_uid, row.min_replicas, row.max_replicas
    query = select(*asked, row.began_at, func.coalesce(row.ended_at, during.end)).filter_by(service_name=service)
    query = query.where(row.began_at < during.end + DRAIN_TIME)
    found = db.execute(query.where(or_(row.ended_at.is_(None), row.ended_at > during.start - DRAIN_TIME)))
    return [Stay(name, payer, least, most, Span(began, ended)) for name, payer, least, most, began, ended in found]


def _in_use(db: Session, members: set[str], settings: Settings) -> dict[str, list[Span]]:
    """A request keeps the service awake until it has been idle for long enough, and its pod has gone."""
    after, spans = timedelta(seconds=settings.idle_s) + _LONGEST_DRAIN, defaultdict(list)
    query = select(CallRow.submission_id, CallRow.first_at, CallRow.last_at)
    for member, first_at, last_at in db.execute(query.where(is_any(CallRow.submission_id, members))):
        spans[member].append(Span(first_at, last_at + after))
    return {member: joined(own) for member, own in spans.items()}


def record_pods(
    ledger: Ledger, pods: Sequence[PodLifetime], listed_at: datetime, submission_id: str | None
) -> set[str]:
    """`pods` are all that existed at `listed_at`, of one submission or of all.

    One that has vanished is taken to have ended halfway between then and when it was last seen. Returns the UIDs of
    the predictors for which that is a rough guess.
    """
    for start in range(0, len(pods), BATCH):
        with ledger.writing() as db:
            for pod in pods[start : start + BATCH]:
                _record(db, pod, listed_at)
    vanished = update(PodRow).where(PodRow.ended_at.is_(None), PodRow.seen_at < listed_at)
    vanished = vanished.filter_by(submission_id=submission_id) if submission_id else vanished
    with ledger.writing() as db:
        halfway = PodRow.seen_at + (listed_at - PodRow.seen_at).self_group().op("/")(2)
        ending = vanished.values(ended_at=halfway).returning(PodRow.uid, PodRow.role, PodRow.seen_at)
        ended = db.execute(ending, execution_options={"synchronize_session": False})
        return {uid for uid, role, seen_at in ended if role == "predictor" and listed_at - seen_at > _WATCHED}


def record_ends(ledger: Ledger, ends: Mapping[str, datetime]) -> None:
    """Replaces those guesses."""
    with ledger.writing() as db:
        for uid, end in ends.items():
            db.execute(update(PodRow).filter_by(uid=uid).values(ended_at=func.greatest(PodRow.seen_at, end)))


def record_pod(ledger: Ledger, pod: PodLifetime, seen_at: datetime) -> None:
    """For the gateway, whose wakes and sleeps a sweep could miss."""
    with ledger.writing_own_rows() as db:
        _record(db, pod, seen_at)


def _record(db: Session, pod: PodLifetime, seen_at: datetime) -> None:
    charged = db.execute(select(SubmissionRow.developer_uid).filter_by(id=pod.submission_id)).first()
    if charged or db.scalar(select(ServiceRow.pool.is_not(None)).filter_by(name=pod.submission_id)):
        payer = {"developer_uid": charged and charged.developer_uid, "is_shared": not charged}
        new = insert(PodRow).values(**pod._asdict(), **payer, seen_at=seen_at)
        changes = {"seen_at": seen_at, "ended_at": pod.ended_at}
        # An older listing that arrives late must not bring a pod back to life.
        is_newer = func.greatest(PodRow.seen_at, PodRow.ended_at) < seen_at
        db.execute(new.on_conflict_do_update(index_elements=[PodRow.uid], set_=changes, where=is_newer))
