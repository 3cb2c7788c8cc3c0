"""Whose fault each failure is, and whether it is tried again. Statuses are as Kubernetes and KServe write them."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import pytest

from slipway.cluster.state.exits import explain_late_start
from slipway.cluster.state.status import judge_quantizer, judge_service
from slipway.core.errors import Code, SlipwayError
from slipway.hub.hub_repo import HubRepo
from slipway.planning.blame import blame_default_reward
from slipway.planning.preflight import run_preflight
from slipway.provider.platform import readiness
from slipway.settings import Settings
from slipway.submission.model import Submission
from slipway_predictor.blame import platform_fault
from tests.support.hub import TOKEN
from tests.support.plans import small_plan

pytestmark = pytest.mark.models

THEN = datetime(2026, 1, 1, tzinfo=UTC)
STAMP = "2026-01-01T00:00:00Z"
SETTINGS = Settings(schedule_timeout_s=1000, pull_timeout_s=500)
WAITS = "waits"
IMAGE = "registry.example.com/slipway-predictor:0.1.0"
PULL = f'failed to pull and unpack image "{IMAGE}": failed to resolve reference "{IMAGE}": '
QUOTA = (
    'pods "chat-v1-predictor-6d5f-x2" is forbidden: exceeded quota: gpus, requested: requests.nvidia.com/gpu=1, '
    "used: requests.nvidia.com/gpu=8, limited: requests.nvidia.com/gpu=8"
)
START_ERROR = (
    "failed to create containerd task: failed to create shim task: OCI runtime create failed: runc create failed: "
    "error running prestart hook #0: nvidia-container-cli: initialization error: nvml error: driver not loaded: unknown"
)


def pod(state, last=None, name="kserve-container", phase="Running"):
    conditions = [
        {"type": "PodScheduled", "status": "True", "lastTransitionTime": STAMP},
        {"type": "Ready", "status": "False", "reason": "ContainersNotReady", "lastTransitionTime": STAMP},
    ]
    container = {"name": name, "image": IMAGE, "ready": False, "state": state, "lastState": last or {}}
    status = {"phase": phase, "conditions": conditions, "containerStatuses": [container]}
    return {"metadata": {"creationTimestamp": STAMP}, "spec": {"containers": [{"image": IMAGE}]}, "status": status}


def service(*pods, after_s=60, **status):
    found = {"metadata": {"creationTimestamp": STAMP}, "status": status}
    return judge_service(found, list(pods), 300, THEN + timedelta(seconds=after_s), SETTINGS).error


def terminated(exit_code, reason, message=""):
    times = {"startedAt": STAMP, "finishedAt": STAMP}
    return {"terminated": {"exitCode": exit_code, "reason": reason, "message": message, **times}}


def crash_loop(*how):
    message = "back-off 10s restarting failed container=kserve-container pod=chat-v1-predictor-6d5f-x2"
    return service(pod({"waiting": {"reason": "CrashLoopBackOff", "message": message}}, terminated(*how)))


def reported(error):
    """As Airflow finds it after the predictor has printed it and exited."""
    return crash_loop(error.code.owner.exit_code, "Error", f"vllm: …\n{error.at('deploy').as_log_line()}\n")


def pulling(reason, message, **when):
    return service(pod({"waiting": {"reason": reason, "message": message}}, phase="Pending"), **when)


def no_pod(message, **when):
    return service(
        conditions=[{"type": "PredictorReady", "status": "False", "reason": "FailedCreate", "message": message}], **when
    )


def quantizer(*how):
    return judge_quantizer(pod(terminated(*how), name="base", phase="Failed"), THEN, SETTINGS).error


def raised(action):
    with pytest.raises(SlipwayError) as caught:
        action()
    return caught.value


def read(site, token=TOKEN, **behaviour):
    name = site.hub.publish(site.folder, **behaviour).name
    with closing(HubRepo(name, "main", endpoint=site.hub.url, token=token, tries=1)) as repo:
        repo.read("model.safetensors", 8, 8)


def preflight(site, **fields):
    settings = Settings(default_reward_repo="platform/gone")
    asked = Submission(model_repo=site.hub.publish(site.folder).name, **fields)
    run_preflight(
        asked.with_defaults(settings), settings, partial(HubRepo, endpoint=site.hub.url), asked=asked
    ).accepted()


def missing_repo_with_backend(site, get_connection):
    site.monkeypatch.setattr(
        readiness, "ensure_secrets_backend_loaded", lambda: [SimpleNamespace(get_connection=get_connection)]
    )
    error = raised(lambda: read(site, token=None, private=True))
    readiness.check_secrets_backends(SimpleNamespace(hub_token=None, settings=SETTINGS), [error])
    raise error


def vault_is_down(conn_id):
    raise ConnectionError


def pod_is_refused(site, airflows_token):
    repo = site.hub.publish(site.folder, private=True)
    settings = SETTINGS.model_copy(update={"shared_owners": ("acme",)})
    hook = SimpleNamespace(settings=settings, open_repo=partial(HubRepo, endpoint=site.hub.url, token=airflows_token))
    error = quantizer(1, "Error", SlipwayError(Code.REPO_NOT_FOUND, "No.", "Do.").at("quantize").as_log_line())
    return readiness.blame_pod_token(
        error,
        hook,
        small_plan(Submission(model_repo=repo.name)).builds[0].model_copy(update={"commit": repo.commit}),
        "ada",
    )


def reward_crash(**asked):
    error = reported(SlipwayError(Code.MODEL_CRASHED, "It did not start.", "Do.", field="reward_repo"))
    return blame_default_reward(error, Submission(model_repo="a/b", **asked))


# The fault, then its owner, its code, and whether the task is tried again.
FAULTS = {
    "the default reward model is gone": (lambda s: raised(lambda: preflight(s)), "platform internal_error no"),
    "their own reward model is gone": (
        lambda s: raised(lambda: preflight(s, reward_repo="my/gone")),
        "submitter repo_not_found no",
    ),
    "they name the default reward model, with a misspelt revision": (
        lambda s: raised(lambda: preflight(s, reward_repo="platform/gone", reward_revision="mian")),
        "submitter repo_not_found no",
    ),
    "they give the default reward model a misspelt revision": (
        lambda s: raised(lambda: preflight(s, reward_revision="mian")),
        "submitter repo_not_found no",
    ),
    "the default reward model crashes": (lambda _: reward_crash(), "platform internal_error no"),
    "their own reward model crashes": (lambda _: reward_crash(reward_repo="my/own"), "submitter model_crashed no"),
    "our token is revoked": (lambda s: raised(lambda: read(s, token="revoked")), "platform hub_unavailable no"),
    "our token is revoked, and the repo private": (
        lambda s: raised(lambda: read(s, token="revoked", private=True)),
        "platform hub_unavailable no",
    ),
    "our token is good, and the repo gated": (lambda s: raised(lambda: read(s, gated=True)), "submitter repo_gated no"),
    "our token is good, and the repo missing": (
        lambda s: raised(lambda: HubRepo("no/such", "main", endpoint=s.hub.url, token=TOKEN)),
        "submitter repo_not_found no",
    ),
    "only the pod lacks the token": (lambda s: pod_is_refused(s, TOKEN), "platform hub_unavailable no"),
    "the repo was made private after preflight": (lambda s: pod_is_refused(s, None), "submitter repo_not_found no"),
    "the CDN answers 403": (lambda s: raised(lambda: read(s, cdn_status=403)), "platform hub_unavailable yes"),
    "the secrets backend is down": (
        lambda s: raised(lambda: missing_repo_with_backend(s, vault_is_down)),
        "platform internal_error yes",
    ),
    "the platform has no token": (
        lambda s: raised(lambda: missing_repo_with_backend(s, lambda conn_id: None)),
        "submitter repo_not_found no",
    ),
    "a predictor's StartError": (lambda _: crash_loop(128, "StartError", START_ERROR), "platform internal_error yes"),
    "a quantizer's StartError": (lambda _: quantizer(128, "StartError", START_ERROR), "platform internal_error yes"),
    "the node restarts under a predictor": (lambda _: crash_loop(255, "Unknown"), "platform internal_error yes"),
    "the node restarts under a quantizer": (lambda _: quantizer(255, "Unknown"), "platform internal_error yes"),
    "a StartError that only KServe recalls": (
        lambda _: service(
            modelStatus={"lastFailureInfo": {"reason": "ModelLoadFailed", "message": START_ERROR, "exitCode": 128}}
        ),
        "platform internal_error yes",
    ),
    "the image refuses our arguments": (
        lambda _: crash_loop(2, "Error", "slipway-predict: error: unrecognized arguments: --x"),
        "platform internal_error no",
    ),
    "vLLM refuses one of our flags": (
        lambda _: reported(platform_fault("vllm: error: unrecognized arguments: --no-use-tqdm-on-load")),
        "platform internal_error no",
    ),
    "the image's libraries do not match": (
        lambda _: reported(platform_fault("RuntimeError: operator torchvision::nms does not exist")),
        "platform internal_error no",
    ),
    "the driver is too old for vLLM": (
        lambda _: reported(
            platform_fault("RuntimeError: The NVIDIA driver on your system is too old (found version 12040).")
        ),
        "platform cluster_not_ready yes",
    ),
    "a stored build is damaged": (
        lambda _: reported(SlipwayError(Code.STORAGE_UNAVAILABLE, "Damaged.", "Do.", permanent=True)),
        "platform storage_unavailable no",
    ),
    "S3 is down as a predictor starts": (
        lambda _: reported(SlipwayError(Code.STORAGE_UNAVAILABLE, "Down.", "Do.")),
        "platform storage_unavailable yes",
    ),
    "late, and still downloading": (lambda _: explain_late_start("", 300), "platform storage_unavailable yes"),
    "late, after a slow download": (
        lambda _: explain_late_start("Downloaded the builds in 280 s\n", 300),
        "platform storage_unavailable yes",
    ),
    "late, after a quick download": (
        lambda _: explain_late_start("Downloaded the builds in 9 s\n", 300),
        "platform cluster_not_ready yes",
    ),
    "the registry limits its rate": (
        lambda _: pulling("ErrImagePull", PULL + "429 Too Many Requests - Server message: toomanyrequests: denied"),
        WAITS,
    ),
    "a back-off that names no cause": (
        lambda _: pulling("ImagePullBackOff", f'Back-off pulling image "{IMAGE}"'),
        WAITS,
    ),
    "the registry resets the connection": (
        lambda _: pulling("ErrImagePull", PULL + "read: connection reset by peer"),
        WAITS,
    ),
    "a back-off past the deadline": (
        lambda _: pulling("ImagePullBackOff", f'Back-off pulling image "{IMAGE}"', after_s=501),
        "platform image_unavailable no",
    ),
    "no such image": (lambda _: pulling("ErrImagePull", PULL + f"{IMAGE}: not found"), "platform image_unavailable no"),
    "the quota is full": (lambda _: no_pod(QUOTA, after_s=999), WAITS),
    "the quota is full past the deadline": (lambda _: no_pod(QUOTA, after_s=1001), "platform no_capacity no"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_has_its_owner_code_and_retry(fault, hub, tiny_llama, monkeypatch):
    cause, expected = FAULTS[fault]
    error = cause(SimpleNamespace(hub=hub, folder=tiny_llama, monkeypatch=monkeypatch))
    assert (f"{error.code.owner} {error.code} {'yes' if error.retryable else 'no'}" if error else WAITS) == expected


def test_what_a_pod_tells_airflow_besides_is_no_part_of_a_report():
    failure = SlipwayError(Code.STORAGE_UNAVAILABLE, "Found.", "Do.", field="model_build", permanent=True).at("deploy")
    assert json.loads(failure.model_dump_json()).keys() == {"code", "owner", "stage", "message", "remedy"}
