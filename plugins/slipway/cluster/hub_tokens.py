"""Users' own Hub tokens. They are kept in one Secret, which is the only one that Airflow may read or change."""

import base64
import hashlib

from slipway.cluster.api import Cluster, Resource

SECRET_NAME = "slipway-hub-users"


def key_of(user: str) -> str:
    return hashlib.sha256(user.encode()).hexdigest()[:32]


def read_token(cluster: Cluster, user: str) -> str | None:
    stored = (cluster.get(Resource.SECRET, SECRET_NAME) or {}).get("data") or {}
    return base64.b64decode(stored.get(key_of(user), "")).decode() or None


def write_token(cluster: Cluster, user: str, token: str | None) -> None:
    """None removes it."""
    changes = {"data": {key_of(user): token and base64.b64encode(token.encode()).decode()}}
    cluster.call("PATCH", cluster.path(Resource.SECRET, SECRET_NAME), changes)
