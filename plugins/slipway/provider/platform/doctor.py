"""Checks an installation, with Airflow's own connections."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import httpx

from slipway.cluster import checks
from slipway.cluster.api import Resource
from slipway.cluster.labels import ROLE
from slipway.cluster.objects.manifests import inference_service, uses_keda
from slipway.cluster.state.pods import is_ready
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.core.ticket import Ticket
from slipway.installation.site import ROLES
from slipway.ledger import gateway_role
from slipway.ledger.serving import routing_queries
from slipway.planning.plan import BuildPlan, Plan
from slipway.provider.hooks import PlatformHook
from slipway.provider.platform.identities import Identities
from slipway.provider.platform.readiness import check_manifests, missing_buckets
from slipway.serving.access import TOKEN
from slipway.serving.service import default_replicas, scaling_warnings
from slipway.settings import Settings
from slipway.submission.model import Profile, Submission

_KNOWN_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TICKET = Ticket(run=0, run_id="doctor", submission_id="doctor")


class Check(Frozen):
    name: str
    ok: bool
    message: str
    remedy: str | None = None


def run_checks(image_timeout_s: float) -> Iterator[Check]:
    hook = PlatformHook()
    settings, identities = hook.settings, Identities(hook, image_timeout_s)
    examinations: dict[str, Callable[[], str]] = {
        "admins": partial(_admins, hook),
        "ledger": partial(_ledger, hook),
        "gateway's role": partial(_gateways_role, hook),
        "buckets": partial(_buckets, hook),
        "kserve": partial(_kserve, hook),
        "permissions": partial(_permissions, hook),
        "manifests": partial(_manifests, hook),
        **({"knative": partial(_knative, hook)} if settings.on_knative else {}),
        **{f"{role} image": partial(identities.check_image, role) for role in ROLES if role != "airflow"},
        **{f"{role} in S3": partial(identities.check_s3, role) for role in ROLES},
        **({"quantizer's GPU": identities.check_gpu} if settings.quantizer_gpus else {}),
        "gateway": partial(_gateway, hook),
        "hub": partial(_hub, hook),
    }
    for name, examination in examinations.items():
        try:
            yield Check(name=name, ok=True, message=examination())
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
        remedy = "Set `admins` to a list of Airflow users, such as [ada], with on-call among them."
        raise SlipwayError(Code.INTERNAL_ERROR, message, remedy)
    return f"{', '.join(hook.settings.admins)} may change any submission."


def _ledger(hook: PlatformHook) -> str:
    hook.ledger.check_migrated()
    return "Reachable and migrated."


def _gateways_role(hook: PlatformHook) -> str:
    name, lacking = gateway_role.role_name(hook.ledger), gateway_role.lacking(hook.ledger)
    if lacking is None or lacking:
        message = f"{name} lacks {', '.join(map(str, lacking))}." if lacking else f"Postgres has no role {name}."
        raise SlipwayError(
            Code.INTERNAL_ERROR, message, "Run helm again for Slipway's chart, whose migration makes it."
        )
    return f"{name} has what the gateway needs of the ledger."


def _buckets(hook: PlatformHook) -> str:
    """It creates one that is missing, as the first run would."""
    for bucket in missing_buckets(hook):
        try:
            hook.store(f"s3://{bucket}").create_bucket()
        except SlipwayError as error:
            message = f"There is no bucket {bucket}, and s3:CreateBucket failed. {error.message}"
            raise SlipwayError(error.code, message, "Correct `bucket`, create it, or set `create_buckets`.") from None
    return f"S3 has {' and '.join(hook.buckets)}."


def _kserve(hook: PlatformHook) -> str:
    checks.check_kind(hook.cluster)
    checks.check_autoscaler(hook.cluster, hook.settings)
    return f"The InferenceService kind is there{', and so is KEDA' if uses_keda(hook.settings) else ''}."


def _permissions(hook: PlatformHook) -> str:
    checks.check_rights(hook.cluster)
    return f"Airflow has its rights in the namespace {hook.settings.namespace}."


def _small_plan() -> Plan:
    sizes = dict.fromkeys(("source_bytes", "stored_bytes", "parameters", "gpu_bytes"), 10**8)
    build = BuildPlan(kind="model", repo=_KNOWN_REPO, commit="0" * 40, profile=Profile.W8A16, **sizes)
    return Plan(submission=Submission(model_repo=_KNOWN_REPO), builds=(build,))


def _manifests(hook: PlatformHook) -> str:
    check_manifests(hook, _small_plan(), "slipway-doctor", _TICKET)
    return "The cluster accepts a quantizer's pod and a service, in a dry run."


def _knative(hook: PlatformHook) -> str:
    service = inference_service("slipway-doctor", _small_plan(), "s3://none/spec.json", "", _TICKET, hook.settings)
    checks.check_knative(hook.cluster, service)
    return "It accepts what KServe would give it, in a dry run."


def _gateway(hook: PlatformHook) -> str:
    """Its pods are ready only once they have read the ledger and listed the predictors."""
    remedy = "Run `slipway secrets`, install Slipway's chart with two `gateway.replicas`, and read its pods' logs."
    if (ready := sum(map(is_ready, hook.cluster.find(Resource.POD, {ROLE: "gateway"})))) < 2:
        message = f"The gateway has {ready} ready pods, and needs two so that one can restart."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, remedy)
    url, headers = f"{hook.settings.gateway_address}/health", {TOKEN: routing_queries.token_of(hook.ledger, "")}
    try:
        health = httpx.get(url, headers=headers, timeout=10).raise_for_status().json()
    except (httpx.HTTPError, ValueError) as error:
        message = f"The gateway does not answer at {url} ({type(error).__name__})."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, "Check `gateway_url`, and the ingress.") from error
    if not health.get("same_ledger"):
        raise SlipwayError(Code.CLUSTER_NOT_READY, "The gateway reads another ledger than Airflow does.", remedy)
    return f"{ready} pods are ready, and it answers at {hook.settings.gateway_address}."


def _hub(hook: PlatformHook) -> str:
    try:
        with closing(hook.open_repo(_KNOWN_REPO, "main")) as repo:
            repo.read_json("config.json")
    except SlipwayError as error:
        remedy = f"Check `hub_endpoint`, the network, and the token in the connection {hook.settings.hub_conn_id}."
        raise SlipwayError(Code.HUB_UNAVAILABLE, error.message, remedy) from error
    return f"Read a public model from {hook.settings.hub_endpoint}."
