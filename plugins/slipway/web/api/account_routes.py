"""The routes for keys, Hub tokens, teams and usage. None starts a run, whose conf and logs would keep a secret."""

from datetime import UTC, date, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query, Response
from pydantic import BeforeValidator, Field

from slipway.accounts.keys import Key, KeyName, KeyRequest, NewKey
from slipway.accounts.rights import Team, Transfer
from slipway.accounts.sources import HubToken, NewHubToken
from slipway.accounts.usage import Period, TokenUsage, Usage, as_csv, tokens_as_csv
from slipway.cluster import hub_tokens
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import RefusalError
from slipway.core.frozen import Frozen
from slipway.core.text import listed_names
from slipway.hub.account import account_of
from slipway.ledger.accounts import keys, teams, transfers, usage_queries
from slipway.ledger.accounts.teams import read_rights
from slipway.reports.lists import BlankIsNone
from slipway.submission.model import Name, TeamName
from slipway.web.access import Platform, audit, may_trigger
from slipway.web.airflow_api import Airflow
from slipway.web.parameters import MAY_BE_CSV, ByText, csv_download
from slipway.web.threads import in_own_thread

router = APIRouter()
_Members = Annotated[tuple[Name, ...], Field(min_length=1, max_length=1000), BeforeValidator(listed_names)]
_Owner = Annotated[Name, Body(min_length=1, description="A user or a team. `user:` or `team:` before it says which.")]
_Day = Annotated[date | None, BlankIsNone]


@router.get("/hub-token")
@in_own_thread
def hub_token(platform: Platform, airflow: Airflow) -> HubToken:
    """Whether you have one, and what the Hub says of it."""
    token = hub_tokens.read_token(platform.cluster, airflow.user_name)
    account = account_of(token, platform.settings.hub_endpoint) if token else None
    return _status(account) if token else HubToken(is_set=False)


@router.post("/hub-token", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def set_hub_token(new: NewHubToken, platform: Platform, airflow: Airflow) -> HubToken:
    """Your private and gated repos are read with it. It is never shown again."""
    if (account := account_of(new.token, platform.settings.hub_endpoint)) is None:
        raise RefusalError(422, "The Hub refuses this token, so nothing was changed.", "Make one that may read.")
    hub_tokens.write_token(platform.cluster, airflow.user_name, new.token)
    audit(airflow.user_name, "set_hub_token", account=account)
    return _status(account)


@router.delete("/hub-token")
@in_own_thread
def remove_hub_token(platform: Platform, airflow: Airflow) -> HubToken:
    hub_tokens.write_token(platform.cluster, airflow.user_name, None)
    audit(airflow.user_name, "remove_hub_token")
    return HubToken(is_set=False)


def _status(account: str | None) -> HubToken:
    return HubToken(is_set=True, works=None if account == "" else bool(account), account=account or None)


@router.get("/keys")
@in_own_thread
def list_keys(platform: Platform, airflow: Airflow) -> list[Key]:
    """Yours and your teams'. Admins get everyone's."""
    return keys.visible_to(platform.ledger, airflow.user_name, platform.settings)


@router.post("/keys", status_code=201, dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def create_key(request: KeyRequest, platform: Platform, airflow: Airflow) -> NewKey:
    """The key is in this answer and nowhere else."""
    made = keys.create(platform.ledger, airflow.user_name, request, platform.settings)
    audit(airflow.user_name, "create_key", **dict(request))
    return made


@router.delete("/keys/{name}")
@in_own_thread
def revoke_key(name: KeyName, platform: Platform, airflow: Airflow, owner: ByText = None) -> Key:
    """It stops working within seconds. Name its `owner` if that is a team, or another user."""
    key = keys.revoke(platform.ledger, airflow.user_name, owner or airflow.user_name, name, platform.settings)
    audit(airflow.user_name, "revoke_key", name=key.name, owner=key.owner)
    return key


@router.get("/teams")
@in_own_thread
def list_teams(platform: Platform) -> list[Team]:
    return teams.list_teams(platform.ledger)


@router.post("/teams/{name}", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def set_team(
    name: TeamName, members: Annotated[_Members, Body(embed=True)], platform: Platform, airflow: Airflow
) -> Team:
    """They replace its members. Only an admin may make a new team."""
    team = teams.set_members(platform.ledger, name, members, airflow.user_name, platform.settings)
    audit(airflow.user_name, "set_team", **dict(team))
    return team


@router.post("/transfer", dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def transfer(from_owner: _Owner, to_owner: _Owner, platform: Platform, airflow: Airflow) -> Transfer:
    """Moves submissions, endpoints, arenas, suites and keys."""
    moved = transfers.transfer(platform.ledger, from_owner, to_owner, airflow.user_name, platform.settings)
    audit(airflow.user_name, "transfer", **moved.model_dump())
    return moved


class UsageFilters(Frozen):
    since: _Day = None
    until: _Day = None
    period: Period = Period.MONTH
    developer: ByText = None

    @property
    def days(self) -> tuple[date, date]:
        """By default, this month so far."""
        today, until = datetime.now(UTC).date(), self.until
        since = self.since or min(until or today, today).replace(day=1)
        if until and until < since:
            raise RefusalError(422, f"The period would end on {until}, before it begins on {since}.", "Swap the two.")
        return since, max(since, min(until or today, today))


class _UsageQuery(UsageFilters):
    format: Literal["json", "csv"] = "json"


@router.get("/usage", response_model=list[Usage], responses=MAY_BE_CSV)
@in_own_thread
def usage(platform: Platform, asked: Annotated[_UsageQuery, Query()]) -> list[Usage] | Response:
    """GPU time by developer and period, from the start of `since` to the end of `until`, in UTC."""
    rows = usage_queries.usage(platform.ledger, *asked.days, asked.period, asked.developer)
    return rows if asked.format == "json" else csv_download(as_csv(rows), "slipway-usage.csv")


@router.get("/usage/tokens", response_model=list[TokenUsage], responses=MAY_BE_CSV)
@in_own_thread
def token_usage(
    platform: Platform, airflow: Airflow, asked: Annotated[_UsageQuery, Query()]
) -> list[TokenUsage] | Response:
    """Requests and tokens by key, model and period, of your keys and your teams'. `developer` is the keys' owner."""
    reader = read_rights(platform.ledger, airflow.user_name, platform.settings)
    rows = usage_queries.tokens(platform.ledger, reader, *asked.days, asked.period, asked.developer)
    return rows if asked.format == "json" else csv_download(tokens_as_csv(rows), "slipway-tokens.csv")
