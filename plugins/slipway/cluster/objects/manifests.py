"""The manifests of the inspector's and quantizer's pods, and of an InferenceService and its scaling.

That signal is open requests. KServe's default is CPU, which says little about a server that waits for its GPU.
"""

import copy
import math
from collections.abc import Mapping

from slipway.cluster.api import Object
from slipway.cluster.hub_tokens import SECRET_NAME, key_of
from slipway.cluster.labels import ROLE, RUN_ANNOTATION, labels_for
from slipway.cluster.objects.arguments import inspector_options, predictor_arguments, quantizer_arguments
from slipway.core.ticket import Ticket
from slipway.planning.builds.sources import OWN_REPOS, OWN_TOKEN
from slipway.planning.plan import BuildPlan, Plan, Size
from slipway.planning.pool import Pool
from slipway.planning.sizing import size_inspector, size_quantizer, size_service
from slipway.serving.access import token_digest
from slipway.serving.service import Replicas
from slipway.settings import Settings
from slipway.submission.intake.repo_names import is_in_s3
from slipway.submission.model import Kind

_HEADROOM = 0.7  # A new replica takes minutes to start, so it is asked for before the others are full.
QUANTIZER_CONTAINER = "base"  # What KubernetesPodOperator looks for.
PREDICTOR_CONTAINER = "kserve-container"  # What KServe looks for.
PREDICTOR_PORT = 8080
_USER = 2000  # The user of all three images, and of vLLM's.
_SCRATCH, CACHE = "/tmp", "/cache"
# An autoscaler that evicts a quantizer to pack its nodes throws GPU time away.
_DO_NOT_EVICT = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


def uses_keda(settings: Settings) -> bool:
    return bool(settings.prometheus_url) and not settings.on_knative


def autoscaler_annotations(settings: Settings) -> dict[str, str]:
    return {"serving.kserve.io/autoscalerClass": "keda"} if uses_keda(settings) else {}


def scaling_fields(submission_id: str, replicas: Replicas, concurrency: int | None, settings: Settings) -> Object:
    """For `spec.predictor`. `concurrency` is what one replica was found to carry, if that is known."""
    carried = concurrency or settings.concurrency
    # Knative sleeps and wakes by itself. Otherwise the gateway does that, by stopping the service.
    fields = {"minReplicas": replicas.min if settings.on_knative else max(1, replicas.min), "maxReplicas": replicas.max}
    if settings.on_knative:  # It leaves the same headroom by itself.
        return fields | {"scaleMetric": "concurrency", "scaleTarget": carried}
    if not settings.prometheus_url:
        return fields
    series = f'slipway_requests_open{{namespace="{settings.namespace}",submission="{submission_id}"}}'
    query = f"sum(avg_over_time({series}[1m]))"
    # KEDA divides the sum by the number of replicas.
    external = {
        "metric": {"backend": "prometheus", "serverAddress": settings.prometheus_url, "query": query},
        "target": {"type": "Value", "value": str(max(1, round(_HEADROOM * carried)))},
    }
    return fields | {"autoScaling": {"metrics": [{"type": "External", "external": external}]}}


def scaling_patch(service: Object, fields: Object) -> Object | None:
    """None if it has those replicas already. A service keeps the kind of autoscaler that it was created with."""
    present = service["spec"]["predictor"]
    if all(present.get(bound) == fields[bound] for bound in ("minReplicas", "maxReplicas")):
        return None
    return {"spec": {"predictor": {name: value for name, value in fields.items() if name in present}}}


def quantizer_pod_name(build_id: str) -> str:
    """One name for each build, so that Kubernetes itself refuses a second pod for it."""
    return f"slipway-build-{build_id}"


def quantizer_pod(name: str, build: BuildPlan, uri: str, ticket: Ticket, settings: Settings) -> Object:
    size = size_quantizer(build, settings)
    return _pod_that_reads_the_hub(
        name, "quantizer", quantizer_arguments(build, uri, _device(size)), size, ticket, settings
    )


def inspector_pod_name(build_id: str, ticket: Ticket) -> str:
    return f"slipway-inspect-{build_id}-{ticket.run}-{ticket.attempt}"


def inspector_pod(name: str, plan: Plan, kind: Kind, ticket: Ticket, settings: Settings) -> Object:
    """On the predictor's image, so that the versions that will serve the model are the ones that judge it."""
    args = [plan.build(kind).repo, *inspector_options(plan, kind, settings)]
    pod = _pod_that_reads_the_hub(name, "inspector", args, size_inspector(settings), ticket, settings)
    pod["spec"]["containers"][0]["command"] = ["slipway-inspect"]
    return pod


def with_own_token(pod: Object, plan: Plan, submitter: str | None) -> Object:
    """A pod that reads the Hub gets its submitter's token too, for the repos that need it."""
    if not (submitter and (repos := [name for name in plan.restricted_repos if not is_in_s3(name)])):
        return pod
    token = {"secretKeyRef": {"name": SECRET_NAME, "key": key_of(submitter), "optional": True}}
    own = [{"name": OWN_TOKEN, "valueFrom": token}, {"name": OWN_REPOS, "value": " ".join(repos)}]
    (pod := copy.deepcopy(pod))["spec"]["containers"][0]["env"] += own
    return pod


def _pod_that_reads_the_hub(
    name: str, role: str, args: list[str], size: Size, ticket: Ticket, settings: Settings
) -> Object:
    container = _container(role, QUANTIZER_CONTAINER, args, size, settings, {"HF_ENDPOINT": settings.hub_endpoint})
    token = {"secretKeyRef": {"name": settings.hub_secret, "key": "HF_TOKEN", "optional": True}}
    container["env"].append({"name": "HF_TOKEN", "valueFrom": token})
    spec = _pod_spec(role, container, size, settings) | {
        "restartPolicy": "Never",
        # Counted from the pod's placement, so a wait for a GPU does not use it up.
        "activeDeadlineSeconds": settings.pull_timeout_s + size.running_s,
        "terminationGracePeriodSeconds": 20,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(name, role, ticket, settings), "spec": spec}


def inference_service(
    name: str, plan: Plan, spec_uri: str, token: str, ticket: Ticket, settings: Settings, pool: Pool | None = None
) -> Object:
    """With one replica, so that a submission that fails the gate wastes no further GPUs."""
    size = size_service(plan.model_copy(update={"service_size": pool.size}) if pool else plan, settings)
    args = predictor_arguments(spec_uri, size, _device(size), _SCRATCH, settings)
    args.append(f"--token-digest={token_digest(token)}")
    args += [f"--shared={pool.model_dump_json()}"] if pool else []
    args += [f"--cache={CACHE}", f"--cache-gb={settings.cache_gb:g}"] if settings.cache_claim else []
    container: Object = _container("predictor", PREDICTOR_CONTAINER, args, size, settings, {}) | {
        "ports": [{"containerPort": PREDICTOR_PORT, "protocol": "TCP"}],
        "readinessProbe": _probe(period_s=2),
        # It is given longer than a run waits, so that the run says why it was late.
        "startupProbe": _probe(period_s=2) | {"failureThreshold": size.running_s + settings.pull_timeout_s},
        "livenessProbe": _probe(period_s=10) | {"failureThreshold": 4},
    }
    container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    metadata = _metadata(name, "predictor", ticket, settings)
    predictor: Object = _pod_spec("predictor", container, size, settings) | {
        "labels": dict(metadata["labels"]),
        "annotations": dict(metadata["annotations"]),
        **scaling_fields(str(ticket.submission_id), Replicas(), None, settings),
    }
    # vLLM's ranks talk through shared memory.
    predictor["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}})
    if settings.cache_claim:
        container["volumeMounts"].append({"name": "cache", "mountPath": CACHE})
        predictor["volumes"].append({"name": "cache", "persistentVolumeClaim": {"claimName": settings.cache_claim}})
        if not settings.on_knative:  # It refuses this field, so there each start touches every file.
            predictor["securityContext"]["fsGroupChangePolicy"] = "OnRootMismatch"
    metadata["annotations"]["serving.kserve.io/deploymentMode"] = settings.deployment_mode
    metadata["annotations"] |= autoscaler_annotations(settings)
    on_knative = settings.on_knative
    if settings.cluster_local:
        metadata["labels"][f"networking.{'knative.dev' if on_knative else 'kserve.io'}/visibility"] = "cluster-local"
    if on_knative:
        # Knative would give up on the revision after ten minutes.
        deadline = settings.schedule_timeout_s + settings.pull_timeout_s + size.running_s
        metadata["annotations"]["serving.knative.dev/progress-deadline"] = f"{deadline}s"
        predictor["timeout"] = settings.knative_timeout_s
        predictor["annotations"]["autoscaling.knative.dev/scale-to-zero-pod-retention-period"] = f"{settings.idle_s:g}s"
    else:
        predictor["terminationGracePeriodSeconds"] = 60  # To drain. Knative refuses this field, and allows longer.
        container["livenessProbe"]["terminationGracePeriodSeconds"] = 5  # One that is frozen cannot drain.
    kind = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService"}
    return kind | {"metadata": metadata, "spec": {"predictor": predictor}}


def probe_pod(name: str, role: str, trial: str, settings: Settings, gpus: int = 0) -> Object:
    """A small pod with a role's image, identity and nodes, for `slipway doctor`."""
    size = Size(gpus=gpus, memory_bytes=1 << (31 if gpus else 29), scratch_bytes=1 << 27, running_s=300, cpus=0.1)
    container = _container(role, QUANTIZER_CONTAINER, [trial], size, settings, {})
    container["command"] = ["slipway-probe-quantizer" if role == "quantizer" else "slipway-probe"]
    metadata = _metadata(name, role, Ticket(run=0, run_id="doctor"), settings)
    metadata["labels"][ROLE] = "probe"
    spec = _pod_spec(role, container, size, settings) | {"restartPolicy": "Never"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def gateway_probe_pod(name: str, gateway: Object, trial: str, settings: Settings) -> Object:
    """The chart, and no setting, says what the gateway runs as. So this copies that from one of its pods."""
    pod, theirs = probe_pod(name, "inspector", trial, settings), gateway["spec"]
    pod["spec"] |= {key: theirs.get(key) for key in ("serviceAccountName", "nodeSelector", "tolerations")}
    pod["spec"]["containers"][0] |= {key: theirs["containers"][0].get(key) for key in ("image", "envFrom")}
    return pod


def _metadata(name: str, role: str, ticket: Ticket, settings: Settings) -> Object:
    defaults = _DO_NOT_EVICT if role == "quantizer" else {}
    annotations = defaults | settings.annotations | getattr(settings, f"{role}_annotations")
    return {
        "name": name,
        "namespace": settings.namespace,
        "labels": labels_for(ticket, role, settings),
        "annotations": annotations | {RUN_ANNOTATION: ticket.run_id},
    }


def _pod_spec(role: str, container: Object, size: Size, settings: Settings) -> Object:
    optional = {
        "nodeSelector": getattr(settings, f"{role}_node_selector"),
        "tolerations": list(getattr(settings, f"{role}_tolerations")),
        "priorityClassName": getattr(settings, f"{role}_priority_class"),
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
    }
    return {key: value for key, value in optional.items() if value} | {
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": _mebibytes(size.scratch_bytes)}}],
        "serviceAccountName": getattr(settings, f"{role}_service_account"),
        "automountServiceAccountToken": False,
        # Kubernetes would add variables named after every Service in the namespace.
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "fsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _container(role: str, name: str, args: list[str], size: Size, settings: Settings, env: Mapping[str, str]) -> Object:
    cpus = size.cpus
    variables = {
        "HOME": _SCRATCH,
        "TMPDIR": _SCRATCH,
        "OMP_NUM_THREADS": str(math.ceil(cpus)),
        "SLIPWAY_S3_REGION": settings.s3_region,
        "SLIPWAY_S3_ENDPOINT_URL": settings.s3_endpoint_url,
        "SLIPWAY_S3_ENCRYPTION": settings.s3_encryption,
        "SLIPWAY_S3_KMS_KEY_ID": settings.s3_kms_key_id,
        **env,
    }
    limits = {"memory": _mebibytes(size.memory_bytes)} | ({settings.gpu_resource: str(size.gpus)} if size.gpus else {})
    requests = limits | {"cpu": f"{math.ceil(cpus * 1000)}m", "ephemeral-storage": _mebibytes(size.scratch_bytes)}
    if role == "predictor":
        # KServe would otherwise set a limit of one CPU, which is under the request.
        limits["cpu"] = str(math.ceil(cpus))
    secret = getattr(settings, f"{role}_s3_secret")
    return ({"envFrom": [{"secretRef": {"name": secret}}]} if secret else {}) | {
        "name": name,
        "image": settings.quantizer_image if role == "quantizer" else settings.predictor_image,
        "args": list(map(_literal, args)),
        "env": [{"name": key, "value": _literal(value)} for key, value in variables.items() if value],
        "resources": {"requests": requests, "limits": limits},
        "volumeMounts": [{"name": "scratch", "mountPath": _SCRATCH}],
        # The program's last line names the failure, and this puts it in the pod's status.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _probe(period_s: int) -> Object:
    return {"httpGet": {"path": "/health", "port": PREDICTOR_PORT}, "periodSeconds": period_s, "timeoutSeconds": 5}


def _device(size: Size) -> str:
    return "cuda" if size.gpus else "cpu"


def _literal(text: str) -> str:
    """The kubelet expands $(NAME), and reads $$ as $."""
    return text.replace("$", "$$")


def _mebibytes(count: int) -> str:
    return f"{math.ceil(count / 2**20)}Mi"
