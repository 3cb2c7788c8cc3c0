"""Is the cluster ready for a submission? Asked before any pod starts."""

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.objects.manifests import uses_keda
from slipway.core.errors import Code, SlipwayError
from slipway.settings import Settings

_RIGHTS = (
    *((verb, Resource.POD, "") for verb in ("create", "get", "list", "delete")),
    ("get", Resource.POD, "log"),
    *((verb, Resource.INFERENCE_SERVICE, "") for verb in ("create", "get", "list", "patch", "delete")),
    *((verb, Resource.SERVICE, "") for verb in ("create", "get", "patch", "delete")),
    *((verb, Resource.DISRUPTION_BUDGET, "") for verb in ("create", "list", "delete")),
)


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
    lacking = [
        f"{verb} {resource.value[1]}/{part}".rstrip("/")
        for verb, resource, part in _RIGHTS
        if not cluster.may(verb, resource, part)
    ]
    if lacking:
        message = f"The namespace {cluster.namespace} is missing, or Airflow may not {', '.join(lacking)} in it."
        raise _not_ready(message, "Apply deploy/kubernetes, with Airflow's service accounts in its RoleBinding.")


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
    kserve_only = ("labels", "annotations", "minReplicas", "maxReplicas", "autoScaling", "scaleMetric", "scaleTarget")
    spec = {key: value for key, value in service["spec"]["predictor"].items() if key not in kserve_only}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": service["metadata"], "spec": spec}
