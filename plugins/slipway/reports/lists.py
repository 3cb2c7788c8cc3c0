"""The lists of submissions and of runs, and their filters."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import AwareDatetime, BeforeValidator, Field

from slipway.core.errors import Code
from slipway.core.frozen import Frozen
from slipway.serving.service import Health
from slipway.submission.status import Status


class Outcome(StrEnum):
    """How a run ended, whatever has become of its submission since."""

    PASSED = "passed"
    FAILED = "failed"


def _blank_to_none(value: object) -> object:
    """A form sends its empty fields too, and Postgres cannot search for NUL."""
    return (value.replace("\0", "").strip() or None) if isinstance(value, str) else value


BlankIsNone = BeforeValidator(_blank_to_none)


class Filters(Frozen):
    """Which submissions or runs a list shows."""

    status: Annotated[Status | None, BlankIsNone] = None
    outcome: Annotated[Outcome | None, BlankIsNone] = Field(None, description="How the run ended.")
    developer: Annotated[str | None, BlankIsNone] = None
    code: Annotated[Code | None, BlankIsNone] = Field(None, description="A failure code.")
    search: Annotated[str | None, BlankIsNone] = Field(None, description="Part of an id, name, repo or developer.")
    label: Annotated[str | None, BlankIsNone] = Field(None, description="name=value, or only a label's name.")
    before: Annotated[AwareDatetime | None, BlankIsNone] = Field(None, description="Only those created earlier.")
    cursor: int | None = Field(None, ge=0, lt=2**63, description="The `next_cursor` of the page before.")
    limit: int = Field(50, ge=1, le=200)

    def as_query(self) -> dict[str, str | int]:
        return self.model_dump(mode="json", exclude_defaults=True)


class Summary(Frozen):
    """A row in the list of submissions."""

    submission_id: str
    status: Status
    model_repo: str
    model_name: str
    developer_uid: str | None
    failure_code: Code | None
    created_at: datetime
    health: Health | None = None
    endpoints: tuple[str, ...] = ()
    keeping_text: tuple[str, ...] = ()
    """Those of its endpoints that do."""
    labels: dict[str, str] = Field(default_factory=dict)


class Page(Frozen):
    submissions: tuple[Summary, ...]
    next_cursor: int | None


class RunSummary(Frozen):
    """A row in the list of deploy runs. A refused run has no submission, and only the names that could be read."""

    run_id: str
    submission_id: str | None
    status: Status
    model_repo: str | None
    model_name: str | None
    developer_uid: str | None
    failure_code: Code | None
    created_at: datetime


class RunPage(Frozen):
    runs: tuple[RunSummary, ...]
    next_cursor: int | None
