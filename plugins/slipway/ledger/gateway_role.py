"""The gateway's role in Postgres. It faces the internet, so it may use only what it needs of the ledger."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from psycopg import errors, sql
from sqlalchemy import func, select, text
from sqlalchemy.orm import Session

from slipway.core.errors import Code, SlipwayError
from slipway.installation.secrets import gateway_role
from slipway.ledger.database import Ledger
from slipway.ledger.tables import Base

_TO_ROUTE = ("arenas", "canaries", "endpoints", "entrants", "gateway_config", "keys", "secret", "services", "targets")
_TO_COUNT = ("calls", "canary_conversations", "pods", "records", "request_minutes", "thumb_totals", "thumbs", "tokens")
# Not its prompts, templates or repos.
_OF_A_SUBMISSION = (
    "id number owner created_at status closing stress service_name attached developer_uid reserved_gpus replicas"
)
_SEQUENCE = "slipway_requests_number_seq"


class Privilege(NamedTuple):
    action: str
    table: str
    column: str | None = None

    def __str__(self) -> str:
        return f"{self.action} on {self.table}" + (f".{self.column}" if self.column else "")


def _needed() -> Iterator[Privilege]:
    for table in (*_TO_ROUTE, "team_members", *_TO_COUNT, "battles", "requests"):
        yield Privilege("SELECT", f"slipway_{table}")
    for column in _OF_A_SUBMISSION.split():
        yield Privilege("SELECT", "slipway_submissions", column)
    for table in (*_TO_COUNT, "battles", "requests", "texts"):
        yield Privilege("INSERT", f"slipway_{table}")
    for table in _TO_COUNT:
        yield Privilege("UPDATE", f"slipway_{table}")
    for table, column in (("battles", "has_vote"), ("keys", "last_used_at"), ("services", "wake_s")):
        yield Privilege("UPDATE", f"slipway_{table}", column)
    yield Privilege("USAGE", _SEQUENCE)


NEEDED = tuple(_needed())


def role_name(ledger: Ledger) -> str:
    return gateway_role(ledger.engine.url.database or "")


def provide(ledger: Ledger, password: str) -> None:
    """Makes the role, or sets its password, and gives it what it needs and nothing else."""
    name = role_name(ledger)
    role, can_log_in = sql.Identifier(name), _can_log_in(ledger, password)
    with ledger.writing() as db:
        driver: Any = db.connection().connection.driver_connection
        database, schema = map(sql.Identifier, db.execute(select(func.current_database(), func.current_schema())).one())
        if not can_log_in:
            # Hashed here, so that the server's log cannot show it.
            hashed = driver.pgconn.encrypt_password(password.encode(), name.encode(), b"scram-sha-256").decode()
            verb = sql.SQL("ALTER" if _exists(db, name) else "CREATE")
            try:
                driver.execute(sql.SQL("{} ROLE {} LOGIN PASSWORD {}").format(verb, role, hashed))
                driver.execute(sql.SQL("ALTER ROLE {} SET search_path = {}").format(role, schema))
            except errors.InsufficientPrivilege:
                remedy = (
                    f"Give that login CREATEROLE, or make the role {name} yourself, with LOGIN and the password under "
                    "`gateway-password` in the Secret slipway-ledger."
                )
                message = "The ledger's login may not make the gateway's role."
                raise SlipwayError(Code.INTERNAL_ERROR, message, remedy, permanent=True) from None
        statements = [
            sql.SQL("GRANT CONNECT ON DATABASE {} TO {}").format(database, role),
            sql.SQL("GRANT USAGE ON SCHEMA {} TO {}").format(schema, role),
            *(sql.SQL("REVOKE ALL ON {} FROM {}").format(sql.Identifier(each), role) for each in Base.metadata.tables),
        ]
        for action, table, column in NEEDED:
            columns = sql.SQL("({})").format(sql.Identifier(column)) if column else sql.SQL("")
            grant = sql.SQL("GRANT {} {} ON {} TO {}")
            statements.append(grant.format(sql.SQL(action), columns, sql.Identifier(table), role))
        driver.execute(sql.SQL("; ").join(statements))


def lacking(ledger: Ledger) -> list[Privilege] | None:
    """None if there is no such role."""
    name = role_name(ledger)

    def has(action: str, table: str, column: str | None) -> Any:
        if column:
            return func.has_column_privilege(name, table, column, action)
        return (func.has_sequence_privilege if table == _SEQUENCE else func.has_table_privilege)(name, table, action)

    with ledger.reading() as db:
        if not _exists(db, name):
            return None
        held = db.execute(select(*(has(*each) for each in NEEDED))).one()
    return [each for each, is_held in zip(NEEDED, held, strict=True) if not is_held]


def _exists(db: Session, name: str) -> bool:
    return bool(db.scalar(text("SELECT 1 FROM pg_roles WHERE rolname = :name"), {"name": name}))


def _can_log_in(ledger: Ledger, password: str) -> bool:
    as_gateway = Ledger(ledger.engine.url.set(username=role_name(ledger), password=password))
    try:
        with as_gateway.reading():
            return True
    except SlipwayError:
        return False
    finally:
        as_gateway.engine.dispose()
