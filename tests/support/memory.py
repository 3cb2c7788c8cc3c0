"""A cluster and an S3 in memory, for tests that make writes fail at chosen moments."""

import copy
import uuid
from datetime import UTC, datetime
from typing import ClassVar

from airflow.providers.amazon.aws.hooks.s3 import S3Hook

from slipway.cluster.api import ClusterError, Resource
from slipway.cluster.labels import KSERVE_SERVICE, is_stopped

_READY = [{"type": "Ready", "status": "True"}]


def merged(found, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    both = (found or {}) | {key: merged((found or {}).get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


class MemoryCluster:
    """It refuses a write from a stale read, as the API server does. Pods follow their service one listing late."""

    namespace = "slipway"

    def __init__(self):
        self.objects = {resource: {} for resource in Resource}
        self.before_write, self.after_write = [], []
        self.url_of = "http://{}".format

    def may(self, *_):
        return True

    def log(self, *_, **__):
        return ""

    def get(self, resource, name):
        return copy.deepcopy(self.objects[resource].get(name))

    def find(self, resource, labels, _fields=None):
        stored = self.objects[resource].values()
        found = copy.deepcopy([each for each in stored if labels.items() <= each["metadata"]["labels"].items()])
        if resource is Resource.POD:
            self.run_controller()
        return found

    def create(self, resource, manifest):
        self._write(resource, manifest["metadata"]["name"], None, self._new(manifest))

    def patch(self, resource, found, changes):
        self._write(resource, found["metadata"]["name"], found, merged(found, changes))

    def delete(self, resource, found):
        self._interrupt(self.before_write)
        name, uid = found["metadata"]["name"], found["metadata"]["uid"]
        if self.objects[resource].get(name, {}).get("metadata", {}).get("uid") == uid:
            del self.objects[resource][name]
        self._interrupt(self.after_write)

    def run_controller(self):
        pods = {}
        for name, service in self.objects[Resource.INFERENCE_SERVICE].items():
            service["status"] = {"conditions": _READY, "address": {"url": self.url_of(name)}}
            predictor = service["spec"]["predictor"]
            for number in range(0 if is_stopped(service) else predictor["minReplicas"]):
                pod_name = f"{name}-{service['metadata']['uid'][:8]}-{number}"
                metadata = {"name": pod_name, "labels": predictor["labels"] | {KSERVE_SERVICE: name}}
                status = {"phase": "Running", "startTime": datetime.now(UTC).isoformat(), "conditions": _READY}
                new = self._new({"metadata": metadata, "spec": predictor, "status": status})
                pods[pod_name] = self.objects[Resource.POD].get(pod_name, new)
        self.objects[Resource.POD] = pods

    def _new(self, manifest):
        made = {
            "uid": uuid.uuid4().hex,
            "namespace": self.namespace,
            "creationTimestamp": datetime.now(UTC).isoformat(),
        }
        return manifest | {"metadata": manifest["metadata"] | made}

    def _write(self, resource, name, found, new):
        self._interrupt(self.before_write)
        present = self.objects[resource].get(name)
        versions = [each and each["metadata"]["resourceVersion"] for each in (found, present)]
        if versions[0] != versions[1]:
            raise ClusterError(409 if present else 404, "It has changed.")
        self.objects[resource][name] = merged(new, {"metadata": {"resourceVersion": uuid.uuid4().hex}})
        self._interrupt(self.after_write)

    @staticmethod
    def _interrupt(interruptions):
        if interruptions:
            interruptions.pop()()


class MemoryS3Hook:
    """What the Amazon provider's operators call."""

    get_s3_bucket_key = staticmethod(S3Hook.get_s3_bucket_key)

    def __init__(self, prefixes):
        self._prefixes = prefixes

    def load_bytes(self, _data, key, bucket, *_):
        self._prefixes.add(f"s3://{bucket}/{key.rpartition('/')[0]}/")

    def delete_objects(self, bucket, keys):
        self._prefixes -= {f"s3://{bucket}/{key}" for key in keys}


class MemoryStore:
    """`prefixes` holds every prefix that has objects."""

    _last_written: ClassVar = {}

    def __init__(self, prefixes, uri):
        self._prefixes, self.uri = prefixes, uri

    def create_bucket(self):
        pass

    def write(self, name=None, data=None):
        self._prefixes.add(self.uri)
        self._last_written[self.uri] = name, data

    def download(self, name, target):
        written, data = self._last_written[self.uri]
        assert (written, self.uri in self._prefixes) == (name, True)
        target.write_bytes(data)

    def prepare_to_empty(self):
        return [uri.split("/", 3)[3] for uri in self.sizes()]

    def empty(self):
        self._prefixes.discard(self.uri)

    def sizes(self):
        return {self.uri} & self._prefixes

    def folders(self):
        return [uri for uri in self._prefixes if uri.startswith(self.uri)]

    def unfinished(self):
        return []
