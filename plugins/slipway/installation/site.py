"""The site file: the few values that are one installation's own, and any of Slipway's settings."""

import ipaddress
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, SecretStr, ValidationError, model_validator

from slipway import __version__
from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.core.secrets import has_credential
from slipway.core.text import did_you_mean, listed_names, quote
from slipway.settings import Settings
from slipway.storage.keys import split_uri
from slipway.submission.intake.parse import decode, parse_file

Role = Literal["airflow", "inspector", "quantizer", "predictor", "gateway"]
ROLES: tuple[Role, ...] = get_args(Role)
MODEL_ROLES: tuple[Role, ...] = ("inspector", "quantizer", "predictor")
SECRET_SETTINGS = {name for name, each in Settings.model_fields.items() if SecretStr in get_args(each.annotation)}
_LISTS = {name for name, each in Settings.model_fields.items() if get_args(each.annotation)[-1:] == (...,)}
_NEEDED = "It needs `registry`, `bucket` and `admins`. docs/installing.md has an example."
_NAMESPACE = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"


def _like(pattern: str, example: str) -> AfterValidator:
    def check(given: str) -> str:
        if not re.fullmatch(pattern, given):
            raise ValueError(f"it should look like {example}")
        return given

    return AfterValidator(check)


def egress_rule(given: str) -> dict[str, str | int]:
    place, _, port = given.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError("each should end in a port, as in 10.0.8.0/24:443 or minio:9000")
    if re.fullmatch(_NAMESPACE, place):
        return {"namespace": place, "port": int(port)}
    return {"cidr": str(ipaddress.ip_network(place.strip("[]"), strict=False)), "port": int(port)}


_Namespace = Annotated[str, _like(_NAMESPACE, "monitoring")]
_Name = Annotated[str, _like(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", "my-name")]
_Url = Annotated[str, _like(r"https?://[\w.-]+(:\d+)?(/[\w./%~+@-]*)?", "https://example.com/path")]


class Site(Frozen):
    """`docs/settings.md` is generated from the descriptions."""

    model_config = ConfigDict(extra="forbid")

    registry: Annotated[
        str, _like(r"[a-z0-9][a-z0-9.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)*/?", "registry.example.com/team")
    ] = Field(description="Where the four images are pushed.")
    bucket: Annotated[str, _like(_BUCKET, "my-bucket, without s3://")] = Field(
        description="Holds all that Slipway stores, and reward models too unless there is a `reward_bucket`."
    )
    create_buckets: bool = Field(False, description="Lets Airflow create them.")
    eks_cluster: Annotated[str, _like(r"[A-Za-z0-9][\w-]*", "my-cluster")] | None = Field(
        None, description="The EKS cluster's name, for the command that makes the roles."
    )
    s3_roles: dict[Role, Annotated[str, _like(r"arn:[\w-]+:iam::\d{12}:role/\S+", "arn:aws:iam::…:role/name")]] = Field(
        {}, description="Or IRSA roles of your own, for `airflow`, `inspector`, `quantizer`, `predictor` and `gateway`."
    )
    s3_keys: bool | None = Field(None, description="Or a key for each role. It is the default with `s3_endpoint_url`.")
    airflow_namespace: _Namespace = Field("airflow", description="Where Airflow runs.")
    airflow_url: _Url | None = Field(None, description="Where users reach Airflow, with any path prefix.")
    ingress_class: _Name | None = Field(None, description="Makes an Ingress for `gateway_url` and for `airflow_url`.")
    ingress_annotations: dict[str, str] = Field({}, description="For both, such as cert-manager's issuer.")
    egress: tuple[Annotated[str, AfterValidator(lambda given: egress_rule(given) and given)], ...] = Field(
        (), description="Where else pods may connect: addresses as `10.0.8.0/24:443`, or a namespace as `minio:9000`."
    )
    cache_path: Annotated[str, _like(r"/.+", "/mnt/slipway-cache")] = Field(
        "/mnt/slipway-cache", description="With `cache_claim`: the folder on each node."
    )
    prometheus_namespace: _Namespace | None = Field(None, description="Turns monitoring on, and lets it scrape.")
    prometheus_labels: dict[str, str] = Field({}, description="Those by which it selects monitors and rules.")
    runbook_url: _Url | None = Field(None, description="Where your copy of `docs/runbook.md` is, for the alerts.")
    given: dict[str, str]
    """The settings that the file has, by name, each as the text of its variable."""

    @property
    def uses_keys(self) -> bool:
        return bool(self.given.get("s3_endpoint_url")) if self.s3_keys is None else self.s3_keys

    def image(self, role: Role) -> str:
        return f"{self.registry.rstrip('/')}/slipway-{role}:{__version__}"

    @cached_property
    def variables(self) -> dict[str, str]:
        """For each of Airflow's components."""
        implied = {
            "model_bucket": self.bucket,
            "reward_bucket": self.bucket,
            "quantizer_image": self.image("quantizer"),
            "predictor_image": self.image("predictor"),
            "inspector_service_account": "slipway-inspector",
            "gpu_memory_gib": "79",  # What an H100 of 80 GB really has.
        } | {f"{role}_s3_secret": f"slipway-{role}-s3" for role in MODEL_ROLES if self.uses_keys}
        return {f"SLIPWAY_{name.upper()}": value for name, value in (implied | self.given).items()}

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_variables(self.variables | {"SLIPWAY_WEBHOOK_SECRET": "is in a Secret"})

    @model_validator(mode="after")
    def _can_be_installed(self) -> Self:
        settings, gateway = self.settings, urlsplit(self.settings.gateway_url or "")
        accounts = {getattr(settings, f"{role}_service_account") for role in MODEL_ROLES} - {"default"}
        kms_key = settings.s3_kms_key_id if not settings.s3_endpoint_url else None
        for is_wrong, message in (
            (not settings.admins, "`admins` names nobody. List the Airflow users who may change any submission"),
            (not re.fullmatch(_BUCKET, settings.reward_bucket), "`reward_bucket` is not the name of a bucket"),
            (
                settings.namespace == self.airflow_namespace,
                "`namespace` and `airflow_namespace` must differ, so that models' pods are away from Airflow's Secrets",
            ),
            (
                sum(map(bool, (self.uses_keys, self.s3_roles, self.eks_cluster))) > 1,
                "Choose one of `eks_cluster`, `s3_roles` and keys, which `s3_keys` or `s3_endpoint_url` asks for",
            ),
            (self.s3_roles and len(self.s3_roles) < len(ROLES), f"`s3_roles` needs each of {', '.join(ROLES)}"),
            (
                not self.uses_keys and len(accounts) < len(MODEL_ROLES),
                "Each `*_service_account` carries an S3 identity, so they must differ, and none may be `default`",
            ),
            (
                self.ingress_class and not (gateway.scheme == "https" and not gateway.path.strip("/")),
                "`ingress_class` needs a `gateway_url` with https and no path, such as https://models.example.com",
            ),
            (kms_key and ":key/" not in kms_key, "`s3_kms_key_id` should be the key's ARN, which the policies name"),
        ):
            if is_wrong:
                raise ValueError(message)
        for source in settings.sources:
            _check_source(source, settings)
        return self


def _check_source(source: str, settings: Settings) -> None:
    bucket, prefix = split_uri(source)
    if not re.fullmatch(_BUCKET, bucket) or re.search(r"[*?$]", prefix):
        raise ValueError(f"The source {quote(source)} should be a bucket and a prefix without *, ? or $")
    if bucket in (settings.model_bucket, settings.reward_bucket):
        raise ValueError(f"The source {quote(source)} is in Slipway's own bucket, which no submission may read")


SITE_KEYS = [name for name in Site.model_fields if name != "given"]


def read_site(data: bytes) -> Site:
    if not (decode(data).strip() and isinstance(record := parse_file(data), dict)):
        raise _wrong("The site file is not a list of names with their values.", _NEEDED)
    return site_of(record)


def site_of(record: Mapping[str, Any]) -> Site:
    """A setting may be written as its variable is, too."""
    values: dict[str, Any] = {}
    for key, value in record.items():
        name = str(key).lower().removeprefix("slipway_")
        _check_key(name, value)
        if name in values:
            raise _wrong(f"The site file gives `{name}` twice.", "Keep one.")
        if value not in (None, ""):
            values[name] = value
    if missing := [f"`{name}`" for name in ("registry", "bucket", "admins") if name not in values]:
        raise _wrong(f"The site file lacks {' and '.join(missing)}.", _NEEDED)
    given = {name: _as_variable(name, values.pop(name)) for name in list(values) if name not in SITE_KEYS}
    try:
        return Site(**values, given=given)
    except ValidationError as error:
        found = (": ".join([*map(str, e["loc"][:1]), e["msg"].removeprefix("Value error, ")]) for e in error.errors())
        raise _wrong(f"The site file cannot be used. {'. '.join(found)}.", "Correct it.") from None
    except SlipwayError as error:
        raise _wrong(error.message, "Correct it in the site file.") from None


def _check_key(name: str, value: object) -> None:
    if name in SECRET_SETTINGS or has_credential(json.dumps(value, default=str)):
        remedy = "Take it out: `slipway secrets` asks for passwords, keys and tokens, and stores them in the cluster."
        raise _wrong(f"{quote(name)} holds a secret, which would be written into the values.", remedy)
    if name == "model_bucket":
        raise _wrong("The site file has `model_bucket`.", "Call it `bucket`.")
    if name not in (known := (*SITE_KEYS, *Settings.model_fields)):
        remedy = did_you_mean(name, known) or "docs/settings.md lists the names, which all stand at the top level."
        raise _wrong(f"The site file has {quote(name)}, which is not one of its values or a setting.", remedy)


def _as_variable(name: str, value: Any) -> str:
    if name in _LISTS and isinstance(value, str) and not value.startswith("["):
        value = listed_names(value)
    if isinstance(value, str):
        return value
    # YAML's numbers are read as text, and Kubernetes takes this one only as a number.
    return re.sub(r'(?<!\\)("tolerationSeconds": )"(\d+)"', r"\1\2", json.dumps(value, default=str))


def _wrong(message: str, remedy: str) -> SlipwayError:
    return SlipwayError(Code.INVALID_SUBMISSION, message, remedy)
