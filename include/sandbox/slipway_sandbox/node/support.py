"""Whether the node can honour a pod's spec."""

from slipway.cluster.api import Object

# The API server enforces Pod Security on the security contexts. A process here runs as the sandbox's user.
_POD_FIELDS = {
    *("activeDeadlineSeconds", "automountServiceAccountToken", "containers", "dnsPolicy", "enableServiceLinks"),
    *("imagePullSecrets", "nodeName", "nodeSelector", "preemptionPolicy", "priority", "priorityClassName"),
    *("restartPolicy", "schedulerName", "securityContext", "serviceAccount", "serviceAccountName"),
    *("terminationGracePeriodSeconds", "tolerations", "topologySpreadConstraints", "volumes", "affinity"),
}
_CONTAINER_FIELDS = {
    *("args", "command", "env", "envFrom", "image", "imagePullPolicy", "name", "ports", "readinessProbe"),
    *("resources", "securityContext", "terminationMessagePath", "terminationMessagePolicy", "volumeMounts"),
}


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
        *(f"a {kind} probe" for kind in ("exec", "grpc", "tcpSocket") if kind in container.get("readinessProbe", {})),
    ]
