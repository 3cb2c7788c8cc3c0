"""Checks an installation, with Airflow's own connections."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import httpx

from slipway.cluster import checks
from slipway.cluster.api import Resource
from slipway.cluster.labels import ROLE
from slipway.cluster.objects.manifests import image_probe, uses_keda
from slipway.cluster.state.pods import is_ready
from slipway.cluster.state.status import judge_quantizer
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.core.ticket import Ticket
from slipway.ledger.serving import routing_queries
from slipway.planning.plan import BuildPlan, Plan
from slipway.provider.hooks import PlatformHook
from slipway.provider.platform.readiness import check_manifests, missing_buckets
from slipway.serving.access import TOKEN
from slipway.serving.service import default_replicas, scaling_warnings
from slipway.settings import Settings
from slipway.storage.keys import spec_uri
from slipway.submission.model import Profile, Submission

_KNOWN_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Check(Frozen):
    name: str
    ok: bool
    message: str
    remedy: str | None = None


def run_checks(image_timeout_s: float) -> Iterator[Check]:
    hook = PlatformHook()
    examinations: dict[str, Callable[[PlatformHook], str]] = {
        "admins": _admins,
        "ledger": _ledger,
        "buckets": _buckets,
        "kserve": _kserve,
        "permissions": _permissions,
        "manifests": _manifests,
        "quantizer image": partial(_image, role="quantizer", timeout_s=image_timeout_s),
        "predictor image": partial(_image, role="predictor", timeout_s=image_timeout_s),
        "gateway": _gateway,
        "hub": _hub,
    }
    for name, examination in examinations.items():
        try:
            yield Check(name=name, ok=True, message=examination(hook))
        except Exception as cause:
            error = SlipwayError.of(cause)
            yield Check(name=name, ok=False, message=error.message, remedy=error.remedy)


def find_risks(settings: Settings) -> Iterator[Finding]:
    """Settings that work, but are unsafe."""
    if not settings.owners_only:
        message = "Whoever may trigger the DAGs may end or change anyone's submission. Unset SLIPWAY_OWNERS_ONLY."
        yield Finding(code="no_owners", field=None, message=message)
    yield from scaling_warnings(default_replicas(settings), settings)


def _admins(hook: PlatformHook) -> str:
    if not hook.settings.admins:
        message = "Slipway has no admin, so nobody can end or change a submission whose submitter is away."
        remedy = 'Set SLIPWAY_ADMINS to a JSON list of Airflow users, such as ["ada"], with on-call among them.'
        raise SlipwayError(Code.INTERNAL_ERROR, message, remedy)
    return f"{', '.join(hook.settings.admins)} may change any submission."


def _ledger(hook: PlatformHook) -> str:
    hook.ledger.check_migrated()
    return "Reachable and migrated."


def _buckets(hook: PlatformHook) -> str:
    if missing := missing_buckets(hook):
        return f"S3 answers. The first run will create {' and '.join(missing)}, which needs s3:CreateBucket."
    for bucket in hook.buckets:
        hook.store(f"s3://{bucket}").unfinished()
    probe = hook.store(spec_uri(hook.settings.model_bucket, hook.settings.installation, "_doctor", 0))
    probe.write("probe", b"")
    probe.delete(["probe"])
    return "They exist, and Airflow can list, write and delete."


def _kserve(hook: PlatformHook) -> str:
    checks.check_kind(hook.cluster)
    checks.check_autoscaler(hook.cluster, hook.settings)
    return f"The InferenceService kind is there{', and so is KEDA' if uses_keda(hook.settings) else ''}."


def _permissions(hook: PlatformHook) -> str:
    checks.check_rights(hook.cluster)
    return f"Airflow has its rights in the namespace {hook.settings.namespace}."


def _manifests(hook: PlatformHook) -> str:
    sizes = dict.fromkeys(("source_bytes", "stored_bytes", "parameters", "gpu_bytes"), 10**8)
    build = BuildPlan(kind="model", repo=_KNOWN_REPO, commit="0" * 40, profile=Profile.W8A16, **sizes)
    plan = Plan(submission=Submission(model_repo=_KNOWN_REPO), builds=(build,))
    check_manifests(hook, plan, "slipway-doctor", Ticket(run=0, run_id="doctor", submission_id="doctor"))
    return "The cluster accepts a quantizer's pod and a service, in a dry run."


def _image(hook: PlatformHook, role: str, timeout_s: float) -> str:
    name, image = f"slipway-doctor-{uuid.uuid4().hex[:8]}", getattr(hook.settings, f"{role}_image")
    pod = hook.cluster.create(Resource.POD, image_probe(name, role, hook.settings))
    deadline = time.monotonic() + timeout_s
    try:
        while time.monotonic() < deadline:
            state = judge_quantizer(hook.cluster.get(Resource.POD, name) or pod, datetime.now(UTC), hook.settings)
            if state.error:
                raise state.error
            if state.known:
                return f"{image} was pulled, and runs."
            time.sleep(0.5)
    finally:
        hook.cluster.delete(Resource.POD, pod)
    message = f"A pod with {image} did not finish in {timeout_s:g} s."
    raise SlipwayError(Code.IMAGE_UNAVAILABLE, message, "Check that a node has room, or raise --image-timeout.")


def _gateway(hook: PlatformHook) -> str:
    """Its pods are ready only once they have read the ledger and listed the predictors."""
    remedy = "Apply deploy/kubernetes with its image and the Secret slipway-gateway, and read its pods' logs."
    if (ready := sum(map(is_ready, hook.cluster.find(Resource.POD, {ROLE: "gateway"})))) < 2:
        message = f"The gateway has {ready} ready pods, and needs two so that one can restart."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, remedy)
    url, headers = f"{hook.settings.gateway_address}/health", {TOKEN: routing_queries.token_of(hook.ledger, "")}
    try:
        health = httpx.get(url, headers=headers, timeout=10).raise_for_status().json()
    except (httpx.HTTPError, ValueError) as error:
        message = f"The gateway does not answer at {url} ({type(error).__name__})."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, "Check SLIPWAY_GATEWAY_URL, and the ingress.") from error
    if not health.get("same_ledger"):
        raise SlipwayError(Code.CLUSTER_NOT_READY, "The gateway reads another ledger than Airflow does.", remedy)
    return f"{ready} pods are ready, and it answers at {hook.settings.gateway_address}."


def _hub(hook: PlatformHook) -> str:
    try:
        with closing(hook.open_repo(_KNOWN_REPO, "main")) as repo:
            repo.read_json("config.json")
    except SlipwayError as error:
        remedy = (
            f"Check SLIPWAY_HUB_ENDPOINT, the network, and the token in the connection {hook.settings.hub_conn_id}."
        )
        raise SlipwayError(Code.HUB_UNAVAILABLE, error.message, remedy) from error
    return f"Read a public model from {hook.settings.hub_endpoint}."
