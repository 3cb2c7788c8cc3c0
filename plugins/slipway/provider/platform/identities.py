"""Tries each role's image, S3 identity and GPU for `slipway doctor`: Airflow's in this process, the others' in pods."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from slipway import __version__
from slipway.cluster.api import Object, Resource
from slipway.cluster.labels import ROLE, created_at, is_going
from slipway.cluster.objects.manifests import QUANTIZER_CONTAINER, gateway_probe_pod, probe_pod
from slipway.cluster.state.pods import condition_of, container_status, is_finished
from slipway.cluster.state.status import Phase, judge_quantizer
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway.installation.probe import REPORT_PREFIX, Key, Outcome, Trial, try_rights
from slipway.installation.rights import rights_of
from slipway.installation.site import Role
from slipway.provider.hooks import PlatformHook
from slipway.storage.s3 import storage_errors

_AT_ONCE: tuple[Role, ...] = ("quantizer", "inspector", "gateway")
_IMAGE_VALUES = {"inspector": "predictor_image", "gateway": "registry"}


class Identities:
    def __init__(self, hook: PlatformHook, timeout_s: float) -> None:
        self._hook, self._settings, self._timeout_s = hook, hook.settings, timeout_s

    def check_image(self, role: Role) -> str:
        if isinstance(outcome := self._outcomes[role], SlipwayError):
            raise outcome
        if outcome.version != __version__:
            message = f"It has Slipway {outcome.version}, and Airflow has {__version__}."
            raise SlipwayError(Code.IMAGE_UNAVAILABLE, message, _image_remedy(role))
        return f"It runs, and has Slipway {__version__} as Airflow does."

    def check_s3(self, role: Role) -> str:
        outcome, identity = self._outcome_of(role), self._identity(role)
        if outcome.denied:
            message = f"{identity} lacks {', '.join(map(str, outcome.denied))}."
            remedy = f"Give it policies/{role}.json, as `slipway init` writes it for this `bucket` and these `sources`."
            raise SlipwayError(Code.STORAGE_UNAVAILABLE, message, remedy)
        if outcome.s3_error:
            remedy = (
                "If it has no credentials, check `eks_cluster`, `s3_roles` or its key. If S3 is out of reach, check "
                "`s3_endpoint_url`, `s3_region` and `egress`. If a bucket is missing, check `bucket` and `sources`."
            )
            raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"{identity} could not try {outcome.s3_error}.", remedy)
        if outcome.untried:
            return (
                f"{identity} has its other rights. There was no object to try {', '.join(map(str, outcome.untried))}."
            )
        return f"{identity} has its rights."

    def check_gpu(self) -> str:
        settings, outcome = self._settings, self._outcome_of("quantizer")
        if not (gpu := outcome.gpu):
            message = f"The quantizer's pod cannot use a GPU: {outcome.gpu_error}"
            remedy = (
                "Check the node's driver, `gpu_resource` and `quantizer_node_selector`, or set `quantizer_gpus: 0`."
            )
            raise SlipwayError(Code.CLUSTER_NOT_READY, message, remedy)
        found = f"It sees {gpu.name}, with {gpu.memory_gib:.1f} GiB and compute capability {gpu.compute_capability:g}."
        is_weaker = (
            gpu.memory_gib + 1 < settings.gpu_memory_gib or gpu.compute_capability < settings.gpu_compute_capability
        )
        if is_weaker and settings.quantizer_node_selector == settings.predictor_node_selector:
            values = f"`gpu_memory_gib: {int(gpu.memory_gib)}` and `gpu_compute_capability: {gpu.compute_capability:g}`"
            message = f"{found} Services are sized for a better one."
            raise SlipwayError(Code.CLUSTER_NOT_READY, message, f"Set {values}, or `predictor_node_selector`.")
        return found

    def _outcome_of(self, role: Role) -> Outcome:
        if not isinstance(outcome := self._outcomes[role], SlipwayError):
            return outcome
        if role == "airflow":
            raise outcome
        raise SlipwayError(outcome.code, "Not tried, since its pod did not run.", f"See `{role} image`.")

    def _identity(self, role: Role) -> str:
        if role == "airflow":
            return f"The connection {self._settings.aws_conn_id}"
        if role == "gateway":
            return "The gateway's identity"
        secret, account = (getattr(self._settings, f"{role}_{what}") for what in ("s3_secret", "service_account"))
        return f"The key in the Secret {secret}" if secret else f"The service account {account}"

    @cached_property
    def _outcomes(self) -> dict[Role, Outcome | SlipwayError]:
        """A role reads what an earlier one wrote, as in a run. Airflow writes first, and reads and deletes last."""
        written: list[Key] = []

        def attempt(role: Role, only: str | None = None) -> Outcome | SlipwayError:
            rights = tuple(each for each in rights_of(role, self._settings) if only in (None, each.action))
            needs_gpu = role == "quantizer" and self._settings.quantizer_gpus > 0
            trial = Trial(rights=rights, written=tuple(dict.fromkeys(written)), needs_gpu=needs_gpu)
            try:
                outcome = self._try_here(trial) if role == "airflow" else self._try_in_pod(role, trial)
            except Exception as error:
                return SlipwayError.of(error)
            written.extend(outcome.written)
            return outcome

        try:
            attempt("airflow", only="PutObject")
            with ThreadPoolExecutor() as threads:
                outcomes = dict(zip(_AT_ONCE, threads.map(attempt, _AT_ONCE), strict=True))
            return outcomes | {"predictor": attempt("predictor"), "airflow": attempt("airflow")}
        finally:
            for bucket, key in set(written):
                with suppress(SlipwayError):  # Airflow's own check reports that.
                    self._hook.store(f"s3://{bucket}").delete([key])

    def _try_here(self, trial: Trial) -> Outcome:
        with storage_errors("S3"):
            return try_rights(self._hook.s3.get_conn(), trial, self._settings)

    def _try_in_pod(self, role: Role, trial: Trial) -> Outcome:
        cluster = self._hook.cluster
        made = cluster.create(Resource.POD, self._manifest(role, trial))
        try:
            pod = self._await_end(role, made)
            log = cluster.log(pod["metadata"]["name"], QUANTIZER_CONTAINER, lines=20)
        finally:
            cluster.delete(Resource.POD, made)
        if REPORT_PREFIX in log:
            return Outcome.model_validate_json(log.rpartition(REPORT_PREFIX)[2].partition("\n")[0])
        ended = container_status(pod, QUANTIZER_CONTAINER).get("state", {}).get("terminated", {})
        why = shorten((ended.get("message") or pod["status"].get("message") or "").strip(), 300)
        message = (
            f"{pod['spec']['containers'][0]['image']} did not run slipway-probe, as one before 0.3.0 cannot. {why}"
        )
        raise SlipwayError(Code.IMAGE_UNAVAILABLE, message, _image_remedy(role))

    def _manifest(self, role: Role, trial: Trial) -> Object:
        name, text = f"slipway-doctor-{role}-{uuid.uuid4().hex[:8]}", trial.model_dump_json()
        if role != "gateway":
            return probe_pod(name, role, text, self._settings, gpus=int(trial.needs_gpu))
        if not (pods := [each for each in self._hook.cluster.find(Resource.POD, {ROLE: role}) if not is_going(each)]):
            raise SlipwayError(Code.CLUSTER_NOT_READY, "The gateway has no pods.", "Install Slipway's chart.")
        return gateway_probe_pod(name, max(pods, key=created_at), text, self._settings)

    def _await_end(self, role: Role, pod: Object) -> Object:
        deadline = time.monotonic() + self._timeout_s
        while not is_finished(pod := self._hook.cluster.get(Resource.POD, pod["metadata"]["name"]) or pod):
            state = judge_quantizer(pod, datetime.now(UTC), self._settings)
            if state.error and state.error.code is Code.IMAGE_UNAVAILABLE:
                raise SlipwayError(state.error.code, state.error.message, _image_remedy(role))
            if state.error and state.error.code is Code.CLUSTER_NOT_READY:
                raise SlipwayError(state.error.code, state.error.message, "Run `slipway secrets` if one is missing.")
            if time.monotonic() > deadline:
                why = condition_of(pod, "PodScheduled").get("message", "") if state.phase is Phase.QUEUED else ""
                values = (
                    "the chart's `gateway`" if role == "gateway" else f"`{role}_node_selector` and `{role}_tolerations`"
                )
                message = f"Its pod did not finish in {self._timeout_s:g} s. {why}".strip()
                raise SlipwayError(Code.NO_CAPACITY, message, f"Check {values}, or raise --image-timeout.")
            time.sleep(0.25)
        return pod


def _image_remedy(role: Role) -> str:
    value = _IMAGE_VALUES.get(role, f"{role}_image")
    return f"Push the images of {__version__}, and check `{value}` and `image_pull_secrets`."
