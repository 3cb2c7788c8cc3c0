"""The settings that the gateway follows. Airflow stores them in the ledger, so that they are set in one place."""

from typing import Self

from slipway.core.frozen import Frozen
from slipway.settings import Settings


class GatewayConfig(Frozen):
    """Each is the setting of that name."""

    namespace: str
    installation: str
    on_knative: bool
    gpu_resource: str
    predictor_device: str
    model_aliases: tuple[str, ...]
    admins: tuple[str, ...]
    owners_only: bool
    max_gpus: int | None
    max_gpus_per_developer: int | None
    idle_s: float
    wake_deadline_s: float
    max_held: int
    gateway_max_open: int
    # For kept text. What 0.2.0 stored has none of these.
    model_bucket: str = ""
    s3_region: str | None = None
    s3_endpoint_url: str | None = None
    s3_encryption: str | None = None
    s3_kms_key_id: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls.model_validate(settings, from_attributes=True)
