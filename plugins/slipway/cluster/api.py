"""The Kubernetes API, in plain dictionaries, for one namespace."""

import json
from collections.abc import Iterator
from enum import Enum
from typing import Any

from kubernetes.client import ApiException
from kubernetes.dynamic import DynamicClient
from urllib3.exceptions import HTTPError

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten

Object = dict[str, Any]


class Resource(Enum):
    POD = ("/api/v1", "pods")
    INFERENCE_SERVICE = ("/apis/serving.kserve.io/v1beta1", "inferenceservices")
    KNATIVE_SERVICE = ("/apis/serving.knative.dev/v1", "services")
    SERVICE = ("/api/v1", "services")
    SECRET = ("/api/v1", "secrets")
    EVENT = ("/api/v1", "events")
    DISRUPTION_BUDGET = ("/apis/policy/v1", "poddisruptionbudgets")


class ClusterError(SlipwayError):
    def __init__(self, status: int | None, message: str) -> None:
        """`status` is the HTTP status, or None if the API server did not answer."""
        self.status = status
        self.is_over_quota = "exceeded quota" in message
        if self.is_over_quota:
            super().__init__(Code.NO_CAPACITY, message, "Raise the namespace's quota or free some of it, then retry.")
        else:
            remedy = "Run `slipway doctor`, fix what it finds, then retry."
            super().__init__(Code.CLUSTER_NOT_READY, message, remedy, permanent=status in (400, 403, 404, 422))


class Cluster:
    def __init__(self, client: Any, namespace: str) -> None:
        """`client` is a `kubernetes.client.ApiClient`, which brings the address and the credentials."""
        self.namespace = namespace
        # Its `request` is the same in every version of the library. Our paths are fixed, so nothing is discovered.
        self._client = DynamicClient(client, discoverer=lambda *_: None)

    def path(self, resource: Resource, *rest: str) -> str:
        group, plural = resource.value
        return "/".join([group, "namespaces", self.namespace, plural, *rest])

    def get(self, resource: Resource, name: str) -> Object | None:
        try:
            return self.call("GET", self.path(resource, name))
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    def find(self, resource: Resource, labels: dict[str, str], fields: dict[str, str] | None = None) -> list[Object]:
        selectors = {"labelSelector": _selector(labels), "fieldSelector": _selector(fields or {})}
        try:
            items: list[Object] = self.call("GET", self.path(resource), None, **selectors)["items"]
        except ClusterError as error:
            # KServe is not installed, so there are no services.
            if error.status == 404:
                return []
            raise
        return items

    def create(self, resource: Resource, manifest: Object, *, dry_run: bool = False) -> Object:
        # Without Strict, a misspelt field is dropped in silence.
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self.call("POST", self.path(resource), manifest, **query)

    def patch(self, resource: Resource, found: Object, changes: Object) -> Object:
        """A merge patch. It fails with 409 if the object has changed since it was read."""
        metadata = changes.get("metadata", {}) | {"resourceVersion": found["metadata"]["resourceVersion"]}
        path = self.path(resource, found["metadata"]["name"])
        return self.call("PATCH", path, changes | {"metadata": metadata}, fieldValidation="Strict")

    def delete(self, resource: Resource, found: Object, **options: object) -> None:
        """Deletes by UID, so that a newer object with the same name is safe."""
        body = {"preconditions": {"uid": found["metadata"]["uid"]}, "propagationPolicy": "Background", **options}
        try:
            self.call("DELETE", self.path(resource, found["metadata"]["name"]), body)
        except ClusterError as error:
            if error.status not in (404, 409):
                raise

    def may(self, verb: str, resource: Resource, subresource: str = "", name: str = "") -> bool:
        path, plural = resource.value
        group = path.split("/")[2] if path.startswith("/apis/") else ""
        asked = {"namespace": self.namespace, "verb": verb, "group": group, "resource": plural}
        review = {"spec": {"resourceAttributes": asked | {"subresource": subresource, "name": name}}}
        return bool(
            self.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)["status"]["allowed"]
        )

    def log(self, pod: str, container: str, *, lines: int, previous: bool = False) -> str:
        query = {"container": container, "tailLines": str(lines), "previous": str(previous).lower()}
        try:
            return self._send("GET", self.path(Resource.POD, pod, "log"), None, query).decode(errors="replace")
        except ClusterError:
            return ""  # The log is only extra detail for an error message.

    def call(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        answer: Object = json.loads(self._send(method, path, body, query))
        return answer

    def watch(self, path: str, since: str, labels: str) -> Iterator[Object]:
        query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": "300", "labelSelector": labels}
        with self._open("GET", path, None, query, timeout_s=(5, 330)) as stream:
            rest = b""
            for chunk in stream.stream(None):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from map(json.loads, lines)

    def _open(
        self, method: str, path: str, body: Object | None, query: dict[str, str], timeout_s: tuple[int, int] = (5, 30)
    ) -> Any:
        try:
            return self._client.request(
                method,
                path,
                body,
                query_params=list(query.items()),
                content_type="application/merge-patch+json" if method == "PATCH" else "application/json",
                serialize=False,
                _request_timeout=timeout_s,
            )
        except ApiException as error:
            if not error.status:  # A failed TLS handshake.
                raise _unreachable(error) from error
            message = f"Kubernetes answered {error.status} to {method} {path}: {_why(error.body or '')}."
            raise ClusterError(error.status, message) from None

    def _send(self, method: str, path: str, body: Object | None, query: dict[str, str]) -> bytes:
        try:
            data: bytes = self._open(method, path, body, query).data
        except (HTTPError, OSError) as error:
            raise _unreachable(error) from error
        return data


def _selector(wanted: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in wanted.items())


def _unreachable(error: Exception) -> ClusterError:
    return ClusterError(None, f"Could not reach the Kubernetes API: {getattr(error, 'reason', None) or error}.")


def _why(body: str) -> str:
    try:
        return shorten(json.loads(body)["message"], 800)
    except (ValueError, KeyError, TypeError):
        return shorten(str(body).strip(), 200)
