"""Is the cluster ready for a submission? Asked before any pod starts."""

from typing import NamedTuple

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.hub_tokens import SECRET_NAME
from slipway.cluster.objects.manifests import uses_keda
from slipway.core.errors import Code, SlipwayError
from slipway.settings import Settings


class _Right(NamedTuple):
    verb: str
    resource: Resource
    subresource: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {'/'.join(filter(None, [self.resource.value[1], self.subresource, self.name]))}"


_RIGHTS = (
    *(_Right(verb, Resource.POD) for verb in ("create", "get", "list", "delete")),
    _Right("get", Resource.POD, "log"),
    *(_Right(verb, Resource.EVENT) for verb in ("list", "watch")),
    *(_Right(verb, Resource.INFERENCE_SERVICE) for verb in ("create", "get", "list", "patch", "delete")),
    *(_Right(verb, Resource.SERVICE) for verb in ("create", "get", "patch", "delete")),
    *(_Right(verb, Resource.DISRUPTION_BUDGET) for verb in ("create", "list", "delete")),
    _Right("get", Resource.SECRET, name=SECRET_NAME),
)
_NOT_FOR_A_POD = (
    *("labels", "annotations", "timeout"),
    *("minReplicas", "maxReplicas", "autoScaling", "scaleMetric", "scaleTarget"),
)
# By a word of Knative's refusal.
_KNATIVE_FEATURES = {
    "securityContext": "securitycontext",
    "emptyDir": "volumes-emptydir",
    "nodeSelector": "nodeselector",
    "tolerations": "tolerations",
    "priorityClassName": "priorityclassname",
    "persistentVolumeClaim": "persistent-volume-claim",
    "Persistent volume": "persistent-volume-write",
}


def _not_ready(message: str, remedy: str) -> SlipwayError:
    return SlipwayError(Code.CLUSTER_NOT_READY, message, remedy, permanent=True)


def check_kind(cluster: Cluster) -> None:
    if not _serves(cluster, *Resource.INFERENCE_SERVICE.value):
        raise _not_ready("The cluster has no InferenceService kind (serving.kserve.io/v1beta1).", "Install KServe.")


def check_autoscaler(cluster: Cluster, settings: Settings) -> None:
    """A dry run does not find this, since KServe asks for the autoscaler only after it has started a pod."""
    if uses_keda(settings) and not _serves(cluster, "/apis/keda.sh/v1alpha1", "scaledobjects"):
        message = "SLIPWAY_PROMETHEUS_URL asks for KEDA, and the cluster has no ScaledObject kind (keda.sh/v1alpha1)."
        raise _not_ready(message, "Install KEDA, or unset SLIPWAY_PROMETHEUS_URL.")


def _serves(cluster: Cluster, group: str, plural: str) -> bool:
    try:
        return any(resource["name"] == plural for resource in cluster.call("GET", group)["resources"])
    except ClusterError as error:
        if error.status != 404:
            raise
        return False


def check_rights(cluster: Cluster) -> None:
    if lacking := [str(right) for right in _RIGHTS if not cluster.may(*right)]:
        message = f"The namespace {cluster.namespace} is missing, or Airflow may not {', '.join(lacking)} in it."
        remedy = "Install Slipway's chart. Check `namespace` and `airflow_namespace`, and its `airflow.taskAccounts`."
        raise _not_ready(message, remedy)


def dry_run(cluster: Cluster, resource: Resource, manifest: Object) -> None:
    """Admission checks the schema, the namespace, the service account, Pod Security and KServe's webhook."""
    try:
        cluster.create(resource, manifest, dry_run=True)
    except ClusterError as error:
        # 409 means that the name is taken, which is checked after everything else has passed.
        # So is the quota. One that is full now may have room later, and the run will wait for that.
        if error.status != 409 and not error.is_over_quota:
            raise


def has_quota(cluster: Cluster, resource: Resource, manifest: Object) -> bool:
    try:
        cluster.create(resource, manifest, dry_run=True)
    except ClusterError as error:
        if error.retryable:
            raise
        return not error.is_over_quota
    return True


def pod_of(service: Object) -> Object:
    """The pod that KServe will make, so that it can be dry-run too."""
    spec = {key: value for key, value in service["spec"]["predictor"].items() if key not in _NOT_FOR_A_POD}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": service["metadata"], "spec": spec}


def knative_service_of(service: Object) -> Object:
    """What KServe will give Knative."""
    metadata, predictor = service["metadata"], service["spec"]["predictor"]
    scaling = {"min-scale": "minReplicas", "max-scale": "maxReplicas", "metric": "scaleMetric", "target": "scaleTarget"}
    annotations = {f"autoscaling.knative.dev/{name}": str(predictor[field]) for name, field in scaling.items()}
    revision = {
        "metadata": {
            "labels": predictor["labels"],
            "annotations": metadata["annotations"] | predictor["annotations"] | annotations,
        },
        "spec": pod_of(service)["spec"] | {"timeoutSeconds": predictor["timeout"]},
    }
    return {
        "apiVersion": "serving.knative.dev/v1",
        "kind": "Service",
        "metadata": {"name": f"{metadata['name']}-predictor", "labels": metadata["labels"]},
        "spec": {"template": revision},
    }


def check_knative(cluster: Cluster, service: Object) -> None:
    """A dry run of an InferenceService stops at KServe, and a run would hear of a refusal only after its build."""
    try:
        dry_run(cluster, Resource.KNATIVE_SERVICE, knative_service_of(service))
    except ClusterError as error:
        features = [f"kubernetes.podspec-{name}" for word, name in _KNATIVE_FEATURES.items() if word in error.message]
        remedies = {
            "Install Knative Serving, or unset `deployment_mode`.": error.status == 404,
            "Put `deployment_mode` in the site file, and upgrade Slipway's chart.": error.status == 403,
            f"Enable {', '.join(features)} in Knative's config-features.": features,
            "Lower `knative_timeout_s`, or raise Knative's max-revision-timeout-seconds.": "timeoutSeconds"
            in error.message,
        }
        remedy = " ".join(each for each, applies in remedies.items() if applies)
        raise _not_ready(error.message, remedy or "Change the setting that it names, or `deployment_mode`.") from None
