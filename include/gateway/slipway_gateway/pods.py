"""Where the predictors' replicas and the gateway's other pods are. Without the API server, the last list stands."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

from slipway.cluster.api import Cluster, Object, Resource
from slipway.cluster.labels import INSTALLATION, KSERVE_SERVICE, PORT_ANNOTATION, ROLE, attempt_of, label
from slipway.cluster.mirror import Mirror
from slipway.cluster.state.pods import is_ready, passes_its_probe
from slipway.serving.routing import Backend
from slipway.settings import Settings


class Pods:
    def __init__(self, settings: Settings, own_name: str) -> None:
        self._settings, self._own_name = settings, own_name
        self._replicas: dict[tuple[str | None, int], list[str]] = {}
        self.peers: frozenset[str] = frozenset()
        self.leads = False
        """One of the gateway's pods decides what sleeps, so that two never give away the same GPU."""
        self.predictors: Mapping[str | None, list[Object]] = {}
        """By service."""
        self.services: Mapping[str, Object] = {}
        self.is_loaded = False

    @classmethod
    def follow(cls, cluster: Cluster, settings: Settings, own_name: str) -> Self:
        pods = cls(settings, own_name)
        Mirror(cluster, cluster.path(Resource.POD), pods.update, f"{ROLE} in (gateway,predictor)")
        ours = f"{INSTALLATION}={settings.installation}"
        Mirror(cluster, cluster.path(Resource.INFERENCE_SERVICE), pods.update_services, ours)
        return pods

    def update(self, pods: Iterable[Object]) -> None:
        """Any thread may call it."""
        replicas, predictors, peers, ready = defaultdict(list), defaultdict(list), set(), []
        for pod in pods:
            if label(pod, ROLE) == "gateway":
                ready += [pod["metadata"]["name"]] if is_ready(pod) else []
                if passes_its_probe(pod) and pod["metadata"]["name"] != self._own_name:  # Also while it drains.
                    peers.add(_address(pod))
            elif label(pod, INSTALLATION) == self._settings.installation:
                predictors[label(pod, KSERVE_SERVICE)].append(pod)
                if is_ready(pod):
                    replicas[label(pod, KSERVE_SERVICE), attempt_of(pod)].append(_address(pod))
        self.predictors, self.leads = dict(predictors), min(ready, default=None) == self._own_name
        self._replicas, self.peers, self.is_loaded = dict(replicas), frozenset(peers), True

    def update_services(self, services: Iterable[Object]) -> None:
        self.services = {each["metadata"]["name"]: each for each in services}

    def replicas_of(self, backend: Backend) -> list[str]:
        """Knative counts, scales and chooses by itself, and only for requests to the service's own address."""
        if self._settings.on_knative:
            return [backend.url] if backend.url else []
        return self._replicas.get((backend.service, backend.attempt), [])


def _address(pod: Object) -> str:
    ip, own_port = pod["status"]["podIP"], pod["spec"]["containers"][0]["ports"][0]["containerPort"]
    port = pod["metadata"].get("annotations", {}).get(PORT_ANNOTATION, own_port)
    return f"http://[{ip}]:{port}" if ":" in ip else f"http://{ip}:{port}"
