"""Every setting, from `SLIPWAY_*` variables. `docs/settings.md` is generated from the descriptions."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from slipway import __version__
from slipway.chat.formatter import FORMATTERS, Formatter, preset
from slipway.core.errors import Code, SlipwayError
from slipway.submission.model import Policy

_Read = TypeVar("_Read")
_LABEL = r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"
_PresetOrTemplates = Annotated[
    Formatter | None, BeforeValidator(lambda value: preset(value) if str(value) in FORMATTERS else value)
]


class FromEnvironment(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SLIPWAY_", env_ignore_empty=True, frozen=True, protected_namespaces=(), populate_by_name=True
    )

    @classmethod
    def load(cls) -> Self:
        """Reading them takes about 20 ms and a task does it several times, so equal environments share one result."""
        variables = frozenset(item for item in os.environ.items() if item[0].upper().startswith(("SLIPWAY_", "HF_")))
        return cast(Self, cls._load(variables))

    @classmethod
    @lru_cache(maxsize=8)
    def _load(cls, _variables: frozenset[tuple[str, str]]) -> "FromEnvironment":
        return cls._checked(cls)

    @classmethod
    def from_variables(cls, variables: Mapping[str, str]) -> Self:
        """As a process with only these would read them."""
        source = EnvSettingsSource(cls)
        source.env_vars = {name.lower(): value for name, value in variables.items() if value}
        settings = cls.__new__(cls)
        cls._checked(lambda: BaseModel.__init__(settings, **source()))  # BaseSettings' own would read this process's.
        return settings

    @staticmethod
    def _checked(read: Callable[[], _Read]) -> _Read:
        try:
            return read()
        except ValidationError as error:
            found = "; ".join(f"SLIPWAY_{'_'.join(map(str, e['loc'])).upper()}: {e['msg']}" for e in error.errors())
        except SettingsError as error:
            found = f"{error}; it takes JSON"
        raise SlipwayError(Code.INTERNAL_ERROR, f"A setting is wrong. {found}.", "Correct it.", permanent=True)


class SubmissionSettings(FromEnvironment, Policy):
    """Submissions"""

    model_config = FromEnvironment.model_config

    default_formatter: _PresetOrTemplates = Policy.model_fields["default_formatter"]  # type: ignore[assignment]
    default_reward_formatter: _PresetOrTemplates = Policy.model_fields["default_reward_formatter"]  # type: ignore[assignment]
    max_live_per_developer: int | None = Field(None, ge=0, description="Pending and deployed submissions each.")
    max_live: int | None = Field(None, ge=0, description="Pending and deployed submissions in all.")
    max_gpus_per_developer: int | None = Field(None, ge=0, description="GPUs that those of each may scale to.")
    max_gpus: int | None = Field(None, ge=0, description="GPUs that all of them may scale to.")
    owners_only: bool = Field(True, description="Only its submitter and the admins may end, change or promote one.")
    admins: tuple[str, ...] = Field((), description="Airflow's names of those admins, as JSON. `doctor` needs one.")
    portals: tuple[str, ...] = Field((), description="Further users who may charge any `developer_uid`, as JSON.")


class HubSettings(FromEnvironment):
    """The Hub"""

    hub_endpoint: str = Field(
        "https://huggingface.co",
        validation_alias=AliasChoices("SLIPWAY_HUB_ENDPOINT", "HF_ENDPOINT"),
        description="The Hub, or a mirror. `HF_ENDPOINT` works too.",
    )
    hub_conn_id: str = Field("slipway_hub", description="Optional connection whose password is a Hub token.")
    hub_secret: str = Field("slipway-hub", description="Optional Secret with the same token, under `HF_TOKEN`.")
    shared_owners: tuple[str, ...] = Field(
        (),
        description="Hub owners whose private and gated repos everyone may read with that token, as JSON; `*` is all.",
    )


class StorageSettings(FromEnvironment):
    """Storage"""

    aws_conn_id: str = Field("aws_default", description="Airflow's connection to S3.")
    model_bucket: str = Field("slipway-models", description="Holds chat models, specs, suites, pushes and kept text.")
    reward_bucket: str = Field("slipway-rewards", description="Holds reward models.")
    sources: tuple[Annotated[str, Field(pattern=r"^s3://[^/]+")], ...] = Field(
        (), description="Prefixes that submissions may read weights from, as JSON. `{user}` is the submitter."
    )
    s3_region: str | None = Field(None, description="Overrides the connection's, and goes to the pods.")
    s3_endpoint_url: str | None = Field(None, description="For an S3 that is not Amazon's.")
    s3_public_url: str | None = Field(None, description="Where users reach S3 to push, if not where Airflow does.")
    push_limit_gb: float = Field(500, ge=0, description="What one owner's pushes may take.")
    push_keep_days: float = Field(14, gt=0, description="How long a push stays once no submission needs it.")
    s3_encryption: Literal["AES256", "aws:kms"] | None = Field(None, description="`AES256` or `aws:kms`.")
    s3_kms_key_id: str | None = Field(None, description="The key for `aws:kms`.")


class ClusterSettings(FromEnvironment):
    """The cluster"""

    installation: str = Field(
        "slipway", pattern=_LABEL, max_length=40, description="Labels resources and prefixes keys. One per ledger."
    )
    kubernetes_conn_id: str = Field("kubernetes_default", description="Airflow's connection to Kubernetes.")
    namespace: str = Field("slipway", pattern=_LABEL, max_length=36, description="Where pods and services run.")
    gpu_memory_gib: float = Field(80, gt=0, description="Memory of one GPU.")
    gpu_compute_capability: float = Field(9.0, description="Decides which profiles can be served.")
    gpus_per_pod: int = Field(8, ge=1, description="The most GPUs that one service may have.")
    gpu_resource: str = Field("nvidia.com/gpu", description="The resource by which pods ask for GPUs.")
    labels: dict[str, str] = Field({}, description="Further labels on pods and services, as JSON.")
    annotations: dict[str, str] = Field({}, description="Further annotations on pods and services, as JSON.")
    image_pull_secrets: tuple[str, ...] = Field((), description="Names of Secrets, as JSON.")
    poll_s: float = Field(2, gt=0, description="Seconds between looks at a pod or service.")
    defer_after_s: float = Field(5, ge=0, description="How long a task watches a placed pod before it defers.")
    schedule_timeout_s: int = Field(7200, gt=0, description="How long a pod may wait for a node.")
    pull_timeout_s: int = Field(1200, gt=0, description="How long a placed pod may take to pull its image.")
    min_transfer_mb_s: float = Field(25, gt=0, description="Slowest rate that deadlines allow for moving weights.")


class InspectorSettings(FromEnvironment):
    """Inspector pods"""

    inspector_service_account: str = Field("default", description="It needs rights only to read pushes and sources.")
    inspector_s3_secret: str | None = Field(None, description="Or a Secret of `AWS_*` variables, for the same.")
    inspector_labels: dict[str, str] = Field({}, description="Labels for these pods only, as JSON.")
    inspector_annotations: dict[str, str] = Field({}, description="Annotations for these pods only, as JSON.")
    inspector_node_selector: dict[str, str] = Field(
        {}, description="As JSON. They run the predictor's image, so choose nodes that have it."
    )
    inspector_tolerations: tuple[dict[str, Any], ...] = Field((), description="As JSON.")
    inspector_priority_class: str | None = Field(None, description="A PriorityClass.")


class QuantizerSettings(FromEnvironment):
    """Quantizer pods"""

    quantizer_image: str = Field(f"slipway-quantizer:{__version__}", description="The image.")
    quantizer_gpus: int = Field(1, ge=0, le=1, description="0 quantizes on the CPU.")
    quantizer_cpus: float = Field(4, gt=0, description="CPUs that a pod asks for; up to twice that for large models.")
    quantizer_service_account: str = Field("slipway-quantizer", description="Carries the pod's S3 identity.")
    quantizer_s3_secret: str | None = Field(None, description="Or a Secret of `AWS_*` variables.")
    quantizer_labels: dict[str, str] = Field({}, description="Labels for these pods only, as JSON.")
    quantizer_annotations: dict[str, str] = Field({}, description="Annotations for these pods only, as JSON.")
    quantizer_node_selector: dict[str, str] = Field({}, description="As JSON.")
    quantizer_tolerations: tuple[dict[str, Any], ...] = Field((), description="As JSON.")
    quantizer_priority_class: str | None = Field(None, description="A PriorityClass.")


class ServiceSettings(FromEnvironment):
    """Services"""

    predictor_image: str = Field(f"slipway-predictor:{__version__}", description="The image.")
    predictor_engine: Literal["vllm", "torch"] = Field("vllm", description="`vllm` or `torch`.")
    predictor_device: Literal["cuda", "cpu"] = Field("cuda", description="`cpu` asks for no GPU.")
    predictor_cpus: float = Field(4, gt=0, description="CPUs that a replica asks for, and 2 for each further GPU.")
    predictor_service_account: str = Field("slipway-predictor", description="Carries the pod's S3 identity.")
    predictor_s3_secret: str | None = Field(None, description="Or a Secret of `AWS_*` variables.")
    predictor_labels: dict[str, str] = Field({}, description="Labels for services and their pods only, as JSON.")
    predictor_annotations: dict[str, str] = Field({}, description="Annotations for the same, as JSON.")
    predictor_node_selector: dict[str, str] = Field({}, description="As JSON.")
    predictor_tolerations: tuple[dict[str, Any], ...] = Field((), description="As JSON.")
    predictor_priority_class: str | None = Field(None, description="A PriorityClass.")
    predictor_max_wait_s: float = Field(30, gt=0, description="A request that would wait longer gets 429.")
    predictor_queue: int = Field(1024, ge=0, description="Instances that may wait, however briefly.")
    sized_requests: int = Field(2, ge=1, description="A service's GPUs hold this many full-length requests at once.")
    deployment_mode: Literal["Standard", "Knative", "RawDeployment", "Serverless"] = Field(
        "Standard", description="KServe's mode: `Standard` or `Knative`, or their older names."
    )
    knative_timeout_s: int = Field(600, gt=0, description="The longest answer. Knative refuses more than its maximum.")
    min_replicas: int = Field(1, ge=0, description="Replicas of a service whose submission does not say.")
    max_replicas: int = Field(1, ge=1, description="The most that KServe may scale such a service to.")
    scale_timeout_s: int = Field(900, gt=0, description="How long a run waits for further replicas.")
    prometheus_url: str | None = Field(None, description="With this, KEDA scales `Standard` services on open requests.")
    endpoint_type: Literal["ClusterIP", "LoadBalancer"] = Field(
        "ClusterIP", description="Of an endpoint's Service: `ClusterIP` or `LoadBalancer`."
    )
    endpoint_annotations: dict[str, str] = Field({}, description="Annotations for those Services only, as JSON.")
    service_address: Literal["cluster", "ingress"] = Field(
        "cluster", description="Which address Airflow uses: `cluster`, or `ingress` from outside it."
    )
    cluster_local: bool = Field(True, description="Keeps services off KServe's ingress.")
    max_chats: int = Field(128, ge=1, description="Open chats on one API server; half that for any one submission.")
    model_aliases: tuple[str, ...] = Field((), description="Further names that every service answers to, as JSON.")

    @property
    def on_knative(self) -> bool:
        return self.deployment_mode in ("Knative", "Serverless")

    @model_validator(mode="after")
    def _services_are_reachable(self) -> Self:
        if self.cluster_local and self.service_address == "ingress":
            raise ValueError(
                "SLIPWAY_SERVICE_ADDRESS=ingress cannot reach cluster-local services. Set SLIPWAY_CLUSTER_LOCAL=false"
            )
        return self


class SharingSettings(FromEnvironment):
    """Sharing, sleep and the nodes' caches"""

    shared_room: int = Field(32, ge=1, description="Submissions on one shared service. The next starts another.")
    shared_max_rank: int = Field(64, ge=8, le=512, description="A LoRA of a higher rank is merged. A power of two.")
    idle_s: float = Field(900, gt=0, description="A service with no least replica sleeps after this long unused.")
    wake_deadline_s: float = Field(240, gt=0, description="How long the gateway holds a request for a wake.")
    max_held: int = Field(256, ge=1, description="Requests that one of its pods holds for one service.")
    cache_claim: str | None = Field(
        None, description="Names the volume claim on which each node keeps builds and kernels."
    )
    cache_gb: float = Field(500, gt=0, description="The most that one node's cache holds.")

    @model_validator(mode="after")
    def _vllm_takes_the_rank(self) -> Self:
        if self.shared_max_rank.bit_count() != 1:
            raise ValueError("SLIPWAY_SHARED_MAX_RANK is not a power of two")
        return self


class GatewaySettings(FromEnvironment):
    """The gateway and canaries"""

    gateway_url: str | None = Field(None, description="Where apps reach it. Default: its Service in the cluster.")
    ledger_url: SecretStr | None = Field(
        None, description="The ledger's Postgres URL, for the gateway and for `migrate`. The chart sets it."
    )
    gateway_password: SecretStr | None = Field(
        None, description="With this, `migrate` makes the gateway's role in Postgres. The chart sets it."
    )
    gateway_max_open: int = Field(
        4096, ge=2, description="Open requests on one of its pods; half that for any one key."
    )
    max_requests: int = Field(10_000_000, ge=0, description="The most requests that the record keeps.")
    canary_steps: tuple[Annotated[int, Field(ge=1, le=99)], ...] = Field(
        (10, 25, 50), min_length=1, description="A candidate's percentages of the traffic, as JSON."
    )
    canary_step_requests: int = Field(
        100, ge=1, description="Conversations or users that each side needs in each step."
    )
    canary_step_s: float = Field(60, ge=0, description="The least time for each step.")
    judge_interval_s: float = Field(60, ge=0, description="Seconds between judgings of arenas; 0 is only on request.")
    canary_deadline_s: float = Field(3600, gt=0, description="A canary that has not passed by then is inconclusive.")


class GateSettings(FromEnvironment):
    """The stress gate"""

    concurrency: int = Field(2, ge=1, description="Requests that the gate sends at once.")
    stress_percentile: int = Field(70, ge=50, le=99, description="The percentile that is held to the limit.")
    stress_min_requests: int = Field(10, ge=1, description="No verdict on speed before this many.")
    stress_max_requests: int = Field(40, ge=1, description="At this many, the measured percentile decides.")
    stress_max_s: float = Field(300, gt=0, description="And after this many seconds.")
    capacity_budget_s: float = Field(60, ge=0, description="Seconds of rising load after the gate, to find capacity.")
    max_bits_per_byte: float = Field(3, gt=0, description="A model that needs more for a fixed text has bad weights.")
    max_reply_loss: float = Field(
        6, gt=0, description="Replies that the model itself finds less likely, in nats a token, are gibberish."
    )
    max_drift: float = Field(0.15, gt=0, description="How far a service's log-probabilities may be from its build's.")
    max_drift_8_bit_activations: float = Field(0.3, gt=0, description="The same for `w8a8` and `fp8`.")

    @model_validator(mode="after")
    def _caps_are_in_order(self) -> Self:
        if self.stress_min_requests > self.stress_max_requests:
            raise ValueError("SLIPWAY_STRESS_MIN_REQUESTS is over SLIPWAY_STRESS_MAX_REQUESTS")
        return self


class LifecycleSettings(FromEnvironment):
    """Runs and their aftermath"""

    ledger_conn_id: str = Field("slipway_ledger", description="Airflow's connection to the ledger's Postgres.")
    max_active_runs: int = Field(512, ge=1, description="High, so that a refusal never waits behind GPU queues.")
    retries: int = Field(4, ge=0, description="Retries of a task after a platform fault.")
    retry_delay_s: float = Field(15, gt=0, description="The first wait; each is twice the last.")
    platform_grace_s: float = Field(86_400, ge=0, description="How long builds outlive a platform fault.")
    submitter_grace_s: float = Field(0, ge=0, description="How long builds outlive a submitter's fault.")
    lifetime_s: float | None = Field(None, gt=0, description="Services older than this are deactivated.")
    sweep_interval_s: float = Field(300, ge=0, description="Seconds between sweeps; 0 sweeps only on request.")
    sweep_min_age_s: float = Field(600, ge=0, description="The sweeper leaves younger things alone.")
    webhook_url: str | None = Field(None, description="Gets the report at each final status.")
    webhook_secret: SecretStr | None = Field(None, description="Signs it: `whsec_` and a base64 key.")
    notifier: str | None = Field(None, description="Import path of an Airflow notifier, for on-call.")

    @model_validator(mode="after")
    def _webhooks_are_signed(self) -> Self:
        if self.webhook_url and not self.webhook_secret:
            raise ValueError("SLIPWAY_WEBHOOK_URL needs SLIPWAY_WEBHOOK_SECRET")
        return self


class Settings(
    SubmissionSettings,
    HubSettings,
    StorageSettings,
    ClusterSettings,
    InspectorSettings,
    QuantizerSettings,
    ServiceSettings,
    SharingSettings,
    GatewaySettings,
    GateSettings,
    LifecycleSettings,
):
    """All that Airflow's processes read."""

    model_config = FromEnvironment.model_config

    @property
    def gateway_address(self) -> str:
        return (self.gateway_url or f"http://slipway-gateway.{self.namespace}.svc").rstrip("/")


class ClientSettings(FromEnvironment):
    """The client and the command"""

    airflow_url: str | None = Field(None, description="Airflow's address. Without it, a running sandbox's.")
    airflow_username: str | None = Field(None, description="An Airflow user.")
    airflow_password: SecretStr | None = Field(None, description="That user's password.")
    airflow_token: SecretStr | None = Field(None, description="Or a token, which is not renewed.")
    api_key: SecretStr | None = Field(None, description="A key, for `slipway stress` through the gateway.")
    home: str = Field("~/.slipway", description="The sandbox's state.")
    kserve_crd: str | None = Field(None, description="A file with KServe's own CRD, for the sandbox to use.")
