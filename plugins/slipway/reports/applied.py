"""What `slipway apply` has made for a user."""

from slipway.core.frozen import Frozen
from slipway.serving.endpoints import Endpoint
from slipway.serving.replicas import Replicas

APPLY_TAG = "-by-apply"
"""In the id of each run that it starts."""


class Version(Frozen):
    name: str
    submission_id: str
    applied_from: str
    is_deployed: bool
    is_inactive: bool
    replicas: Replicas | None


class Applied(Frozen):
    user: str
    versions: tuple[Version, ...]
    """Those that are not torn down, oldest first."""
    endpoints: tuple[Endpoint, ...]
    """Everyone's."""
    own_endpoints: tuple[str, ...]
    """Those that were made by this user's `apply`."""
