"""Connections and transactions."""

import os
import socket
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from sqlalchemy import (
    ARRAY,
    URL,
    ColumnElement,
    Connection,
    Text,
    any_,
    bindparam,
    create_engine,
    event,
    func,
    make_url,
    select,
)
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError
from sqlalchemy.orm import DeclarativeBase, InstrumentedAttribute, Session

from slipway.core.errors import Code, SlipwayError
from slipway.submission.model import Policy

BATCH = 200
"""The most rows that one transaction writes. Other writers wait while it holds the lock."""
_LOCK = int.from_bytes(b"slipway")
_NOTICE_A_DEAD_SERVER = {"keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}
_UNDEFINED = ("42P01", "42703")  # A table, a column.
_MIGRATE = "Run `slipway migrate` where Airflow's connections can be read."


class Ledger:
    def __init__(self, url: URL | str) -> None:
        self.engine = create_engine(
            make_url(url).set(drivername="postgresql+psycopg"),
            pool_pre_ping=True,
            pool_size=4,
            # Submitters' text stays out of error messages, and so out of logs.
            hide_parameters=True,
            # PgBouncer's transaction pooling cannot keep prepared statements.
            connect_args={"connect_timeout": 10, "prepare_threshold": None} | _NOTICE_A_DEAD_SERVER,
        )
        self._connections: WeakSet[Any] = WeakSet()
        event.listen(self.engine, "connect", lambda connection, _: self._connections.add(connection))

    def disconnect(self) -> None:
        """Fails the queries that other threads are waiting for, as on a server that has gone silent."""
        for connection in list(self._connections):
            was_closed = suppress(OSError, self.engine.dialect.loaded_dbapi.Error)
            with was_closed, socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with self._session() as session:
            session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """A transaction under the lock that all writers share. With one lock, writers cannot deadlock."""
        with self.writing_own_rows() as session:
            session.execute(select(func.pg_advisory_xact_lock(_LOCK)))
            yield session

    @contextmanager
    def writing_own_rows(self) -> Iterator[Session]:
        """Without that lock, for rows that only its caller writes, or that one statement adds to."""
        with self._session() as session:
            # A writer that is frozen or cut off must not hold its locks for ever.
            session.execute(select(func.set_config("idle_in_transaction_session_timeout", "30s", True)))
            yield session

    def hold_lock(self, name: bytes, timeout_s: int) -> Connection:
        """Takes a lock of that name, which lasts until the connection is closed or the process ends."""
        connection = self.engine.connect()
        for limit in ("lock_timeout", "idle_in_transaction_session_timeout"):
            connection.execute(select(func.set_config(limit, f"{timeout_s}s", True)))
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(name))))
        return connection

    def migrate(self, policy: Policy) -> None:
        """`policy` has the platform's defaults, which a migration may need."""
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        config.attributes["defaults"] = policy.model_dump(mode="json", include=set(Policy.model_fields))
        with self.writing() as session:
            config.attributes["connection"] = session.connection()
            command.upgrade(config, "head")

    def check_migrated(self) -> None:
        from alembic.runtime.migration import MigrationContext
        from alembic.script import ScriptDirectory

        wanted = ScriptDirectory(Path(__file__).with_name("migrations")).get_current_head()
        with self.reading() as session:
            context = MigrationContext.configure(session.connection(), opts={"version_table": "slipway_version"})
            found = context.get_current_revision()
        if found != wanted:
            raise SlipwayError(Code.INTERNAL_ERROR, f"The ledger is at revision {found}, not {wanted}.", _MIGRATE)

    @contextmanager
    def _session(self) -> Iterator[Session]:
        try:
            with Session(self.engine, expire_on_commit=False) as session, session.begin():
                yield session
        except (OperationalError, InterfaceError) as error:
            message = f"Could not reach the ledger: {str(error.orig).strip().splitlines()[0]}."
            raise SlipwayError(Code.INTERNAL_ERROR, message, "Retry when its Postgres is back.") from error
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) in _UNDEFINED:
                message = "The ledger's tables are missing or out of date."
                raise SlipwayError(Code.INTERNAL_ERROR, message, _MIGRATE, permanent=True) from error
            raise


def is_any(column: InstrumentedAttribute[str], values: Collection[str]) -> ColumnElement[bool]:
    """One array parameter. With IN, each value would be one, and Postgres takes at most 65,535."""
    return column == any_(bindparam(None, list(values), ARRAY(Text)))


def add_to(db: Session, table: type[DeclarativeBase], key: Mapping[str, object], **amounts: float) -> None:
    """Adds to a row of totals, which begins at zero."""
    sums = {name: getattr(table, name) + amount for name, amount in amounts.items()}
    db.execute(insert(table).values(**key, **amounts).on_conflict_do_update(index_elements=list(key), set_=sums))
