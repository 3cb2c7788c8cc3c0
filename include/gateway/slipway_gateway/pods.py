"""Where the predictors' replicas and the gateway's other pods are. Without the API server, the last list stands."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from kubernetes.client import ApiClient

from slipway.cluster.api import Cluster, Object, Resource
from slipway.cluster.labels import INSTALLATION, KSERVE_SERVICE, PORT_ANNOTATION, ROLE, attempt_of, label
from slipway.cluster.mirror import Mirror
from slipway.cluster.state.pods import is_ready, passes_its_probe
from slipway.serving.gateway_config import GatewayConfig
from slipway.serving.routing import Backend


class Pods:
    cluster: Cluster
    config: GatewayConfig
    """Both are known once it follows the cluster."""

    def __init__(self, api: ApiClient, own_name: str) -> None:
        self._api, self._own_name = api, own_name
        self.addresses: set[str] = set()
        """Of all ready replicas."""
        self._balancer: dict[tuple[str | None, int], list[str]] = {}
        self.peers: frozenset[str] = frozenset()
        self.leads = False
        """One of the gateway's pods decides what sleeps, so that two never give away the same GPU."""
        self.predictors: Mapping[str | None, list[Object]] = {}
        """By service."""
        self.services: Mapping[str, Object] = {}
        self.is_loaded = False

    def follow(self, config: GatewayConfig) -> None:
        self.config, self.cluster = config, (cluster := Cluster(self._api, config.namespace))
        Mirror(cluster, cluster.path(Resource.POD), self.update, f"{ROLE} in (gateway,predictor)")
        ours = f"{INSTALLATION}={config.installation}"
        Mirror(cluster, cluster.path(Resource.INFERENCE_SERVICE), self.update_services, ours)

    def update(self, pods: Iterable[Object]) -> None:
        """Any thread may call it."""
        replicas, predictors, peers, ready = defaultdict(list), defaultdict(list), set(), []
        for pod in pods:
            if label(pod, ROLE) == "gateway":
                ready += [pod["metadata"]["name"]] if is_ready(pod) else []
                if passes_its_probe(pod) and pod["metadata"]["name"] != self._own_name:  # Also while it drains.
                    peers.add(_address(pod))
            elif label(pod, INSTALLATION) == self.config.installation:
                predictors[label(pod, KSERVE_SERVICE)].append(pod)
                if is_ready(pod):
                    replicas[label(pod, KSERVE_SERVICE), attempt_of(pod)].append(_address(pod))
        self.predictors, self.leads = dict(predictors), min(ready, default=None) == self._own_name
        self.addresses = {address for each in replicas.values() for address in each}
        self._balancer, self.peers, self.is_loaded = dict(replicas), frozenset(peers), True

    def update_services(self, services: Iterable[Object]) -> None:
        self.services = {each["metadata"]["name"]: each for each in services}

    def replicas_of(self, backend: Backend) -> list[str]:
        """Knative counts, scales and chooses by itself, and only for requests to the service's own address."""
        if self.config.on_knative:
            return [backend.url] if backend.url else []
        return self._balancer.get((backend.service, backend.attempt), [])


def _address(pod: Object) -> str:
    ip, own_port = pod["status"]["podIP"], pod["spec"]["containers"][0]["ports"][0]["containerPort"]
    port = pod["metadata"].get("annotations", {}).get(PORT_ANNOTATION, own_port)
    return f"http://[{ip}]:{port}" if ":" in ip else f"http://{ip}:{port}"
