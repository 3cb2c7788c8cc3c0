"""The routes for the record of requests, and for kept text."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query

from slipway.core.dags import DEPLOY_DAG, ENDPOINT_DAG
from slipway.evaluation.suites.results import Suite
from slipway.ledger.serving import requests, texts
from slipway.provider.texts import add_case, delete_expired_texts, read_text
from slipway.serving.endpoints import Endpoint
from slipway.serving.kept_text import KeptText, TextRule
from slipway.serving.requests import RecordedRequest, RequestFilters
from slipway.submission.model import EndpointName, SuiteName
from slipway.web import lookups
from slipway.web.access import Platform, audit, may_trigger
from slipway.web.api.eval_routes import Reader
from slipway.web.threads import in_own_thread

router = APIRouter()


@router.get("/requests")
@in_own_thread
def list_requests(
    filters: Annotated[RequestFilters, Query()], platform: Platform, reader: Reader
) -> list[RecordedRequest]:
    """Those to your and your teams' models, newest first. Admins get everyone's."""
    return requests.list_requests(platform.ledger, filters, reader)


@router.get("/requests/{request_id}")
@in_own_thread
def request(request_id: str, platform: Platform, reader: Reader) -> RecordedRequest:
    """By an answer's `id`, or its `x-request-id`."""
    return requests.find(platform.ledger, request_id, reader)


Found = Annotated[RecordedRequest, Depends(request)]


@router.get("/requests/{request_id}/text")
@in_own_thread
def kept_text(found: Found, platform: Platform, reader: Reader) -> KeptText:
    """Only for its endpoint's owner."""
    return read_text(platform, found.id, reader)[0]


@router.post("/requests/{request_id}/case", status_code=201, dependencies=[may_trigger(DEPLOY_DAG)])
@in_own_thread
def make_case(
    found: Found,
    suite: Annotated[SuiteName, Body()],
    platform: Platform,
    reader: Reader,
    expected: Annotated[str | None, Body(description="The whole reply that is right.")] = None,
    asserts: Annotated[list[dict[str, Any]] | None, Body(alias="assert", description="As in a suite's file.")] = None,
    contains: Annotated[str | None, Body(description="What a right reply contains, in any case.")] = None,
) -> Suite:
    """Adds a kept conversation to a suite, or to a new one. Unless something says what is right, its thumb does."""
    checks = [*(asserts or ()), *([{"type": "icontains", "value": contains}] if contains else ())]
    if checks and expected:
        checks.append({"type": "equals", "value": expected})
    added = add_case(
        platform, found, suite, {"assert": checks} if checks else {"expected": expected} if expected else {}, reader
    )
    audit(str(reader.user), "add_case", request=found.id, suite=suite, digest=added.digest)
    return added


@router.post("/endpoints/{name}/text", dependencies=[may_trigger(ENDPOINT_DAG)])
@in_own_thread
def keep_text(name: EndpointName, rule: TextRule, platform: Platform, reader: Reader) -> Endpoint:
    """Only for its owner."""
    texts.set_rule(platform.ledger, name, rule, reader)
    audit(str(reader.user), "keep_text", endpoint=name, rule=rule)
    return lookups.endpoint(platform, name)


@router.delete("/endpoints/{name}/text", dependencies=[may_trigger(ENDPOINT_DAG)])
@in_own_thread
def keep_no_text(name: EndpointName, platform: Platform, reader: Reader) -> Endpoint:
    """Also deletes what was kept."""
    texts.set_rule(platform.ledger, name, None, reader)
    audit(str(reader.user), "keep_no_text", endpoint=name)
    delete_expired_texts(platform)
    return lookups.endpoint(platform, name)
