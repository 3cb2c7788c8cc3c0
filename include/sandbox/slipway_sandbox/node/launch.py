"""Turns a container's spec into a command and an environment, or says why the node cannot honour it."""

import base64
import json
import os
import re
import sys
from pathlib import Path

from slipway.cluster.api import Cluster, ClusterError, Object
from slipway_sandbox.certificates import kubeconfig
from slipway_sandbox.home import Home
from slipway_sandbox.processes import MARK

# The API server enforces Pod Security on the security contexts. A process here runs as the sandbox's user.
_POD_FIELDS = {
    *("activeDeadlineSeconds", "automountServiceAccountToken", "containers", "dnsPolicy", "enableServiceLinks"),
    *("imagePullSecrets", "nodeName", "nodeSelector", "preemptionPolicy", "priority", "priorityClassName"),
    *("restartPolicy", "schedulerName", "securityContext", "serviceAccount", "serviceAccountName"),
    *("terminationGracePeriodSeconds", "tolerations", "topologySpreadConstraints", "volumes", "affinity"),
}
_CONTAINER_FIELDS = {
    *("args", "command", "env", "envFrom", "image", "imagePullPolicy", "name", "ports", "readinessProbe"),
    *("livenessProbe", "startupProbe"),
    *("resources", "securityContext", "terminationMessagePath", "terminationMessagePolicy", "volumeMounts"),
}
# The images that the node "has", with their entry points. Any tag will do, so that services outlive an upgrade.
IMAGES = {
    f"slipway-{role}": [sys.executable, "-m", f"slipway_{role}"] for role in ("quantizer", "predictor", "gateway")
} | {"slipway-airflow": [sys.executable, "-m", "airflow"]}
_PROGRAMS = {
    "slipway": [sys.executable, "-m", "slipway.cli"],
    "slipway-probe": [sys.executable, "-m", "slipway.installation.probe"],
    "slipway-probe-quantizer": [sys.executable, "-m", "slipway_quantizer.probe"],
    "slipway-inspect": [sys.executable, "-m", "slipway_predictor.inspection"],
    "slipway-tidy-cache": [sys.executable, "-m", "slipway_predictor.cache_tidier"],
}
# What an image would bring with it, and what this machine needs to reach the Hub.
_INHERITED = re.compile(rf"PATH|LANG|SSL_CERT_\w+|\w+_CA_BUNDLE|HF_HUB_\w+|AWS_\w+|{MARK}|SPT_NOENV|(?i:\w+_proxy)")


def unsupported_fields(pod: Object) -> list[str]:
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    return [
        *(name for name, value in spec.items() if value and name not in _POD_FIELDS),
        *(name for name, value in container.items() if value and name not in _CONTAINER_FIELDS),
        *("a second container" for _ in spec["containers"][1:2]),
        *(
            f"the volume {volume['name']}"
            for volume in spec.get("volumes", [])
            if "emptyDir" not in volume and not volume["name"].startswith(("kube-api-access", "cache"))
        ),
        *(
            f"a mount at {mount['mountPath']}"
            for mount in container.get("volumeMounts", [])
            if mount["mountPath"] not in ("/tmp", "/cache", "/dev/shm", "/var/run/secrets/kubernetes.io/serviceaccount")
        ),
        *(
            f"the source of {variable['name']}"
            for variable in container.get("env", [])
            if variable.get("valueFrom", {}).keys() - {"secretKeyRef"}
        ),
        *("envFrom other than a Secret" for source in container.get("envFrom", []) if source.keys() - {"secretRef"}),
        *(
            f"a {kind} probe"
            for probe in ("readinessProbe", "livenessProbe", "startupProbe")
            for kind in ("exec", "grpc", "tcpSocket")
            if kind in container.get(probe, {})
        ),
    ]


class WaitingError(Exception):
    """The kubelet's reason and message for a container that it cannot create."""


def expand(text: str, variables: dict[str, str]) -> str:
    """As the kubelet does: $(NAME) is replaced if it is defined, and $$ is $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def prepare(cluster: Cluster, container: Object, scratch: Path, cache: Path) -> tuple[list[str], dict[str, str]]:
    if (image := container["image"].partition(":")[0].removeprefix("registry.example.com/")) not in IMAGES:
        raise WaitingError("ErrImagePull", f'failed to pull and unpack image "{container["image"]}": not found')
    variables: dict[str, str] = {}
    for source in container.get("envFrom", []):
        variables |= _secret(cluster, source["secretRef"])
    for variable in container.get("env", []):
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            if (value := _secret(cluster, reference).get(reference["key"])) is not None:
                variables[variable["name"]] = value
            elif not reference.get("optional"):
                raise WaitingError("CreateContainerConfigError", f"couldn't find key {reference['key']} in Secret")
        else:
            variables[variable["name"]] = expand(variable.get("value", ""), variables)

    def mounted(text: str) -> str:
        """Nothing can be mounted, so where the spec names /tmp or /cache, a folder of the sandbox takes its place."""
        folders = {"tmp": scratch, "cache": cache}
        return re.sub(r"(^|=)/(tmp|cache)(?=/|$)", lambda found: f"{found[1]}{folders[found[2]]}", text)

    given = [mounted(expand(word, variables)) for word in (*container.get("command", []), *container.get("args", []))]
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    environment = inherited | {"PYTHONUNBUFFERED": "1"} | {name: mounted(value) for name, value in variables.items()}
    if not container.get("command"):
        return IMAGES[image] + given, environment
    return _PROGRAMS.get(given[0], given[:1]) + given[1:], environment


def _secret(cluster: Cluster, reference: Object) -> dict[str, str]:
    try:
        secret = cluster.call("GET", f"/api/v1/namespaces/{cluster.namespace}/secrets/{reference['name']}")
    except ClusterError as error:
        if error.status != 404:
            raise
        if reference.get("optional"):
            return {}
        raise WaitingError("CreateContainerConfigError", f'secret "{reference["name"]}" not found') from None
    return {key: base64.b64decode(value).decode() for key, value in secret.get("data", {}).items()}


def service_account(home: Home, cluster: Cluster, spec: Object, folder: Path) -> dict[str, str]:
    """Stands in for the volume that gives a pod its account's token, if it has that."""
    if not any("projected" in volume for volume in spec.get("volumes", [])):
        return {}
    path = f"/api/v1/namespaces/{cluster.namespace}/serviceaccounts/{spec['serviceAccountName']}/token"
    token = cluster.call("POST", path, {"spec": {"expirationSeconds": 365 * 24 * 3600}})["status"]["token"]
    (file := folder / "kubeconfig").write_text(json.dumps(kubeconfig(home, token, cluster.namespace)))
    return {"KUBECONFIG": str(file)}
