"""Makes the Secrets that the two charts expect. They go straight to the cluster, and into no file."""

import base64
import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol
from urllib.parse import quote, unquote, urlsplit

from slipway.core.errors import Code, SlipwayError
from slipway.installation.site import ROLES, Role, Site
from slipway.installation.values import connection_variable


class Kubectl(Protocol):
    def __call__(self, *arguments: str, stdin: str | None = None) -> str: ...


class _Secret(NamedTuple):
    namespace: str
    name: str
    data: dict[str, str]


def gateway_role(database: str) -> str:
    """Roles belong to the whole server, on which only a database's name is sure to be a ledger's own."""
    return f"{database.encode()[:55].decode(errors='ignore')}_gateway"


def s3_secret_of(site: Site, role: Role) -> tuple[str, str]:
    """Its namespace and name."""
    namespace = site.airflow_namespace if role == "airflow" else site.settings.namespace
    return namespace, getattr(site.settings, f"{role}_s3_secret", f"slipway-{role}-s3")


class Secrets:
    """Each value is that of its variable, or else the one in the cluster, or else asked for."""

    def __init__(self, site: Site, kubectl: Kubectl, variables: Mapping[str, str], ask: Callable[[str], str]) -> None:
        self._site, self._kubectl, self._variables, self._ask = site, kubectl, variables, ask
        self._airflow, self._ours = site.airflow_namespace, site.settings.namespace
        self._stored = {
            (namespace, each["metadata"]["name"]): each.get("data", {})
            for namespace in (self._airflow, self._ours)
            for each in json.loads(
                kubectl("get", "secrets", "-n", namespace, "--field-selector=type=Opaque", "-ojson")
            )["items"]
        }

    def store(self) -> list[str]:
        """Returns their names. Nothing is stored until every value is known."""
        wanted = [*self._databases(), self._airflows_keys(), *self._hub(), *self._webhook(), *self._s3_keys()]
        items: list[dict[str, object]] = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
            for name in (self._airflow, self._ours)
        ]
        for namespace, name, data in wanted:
            encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
            metadata = {"name": name, "namespace": namespace}
            items.append({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": encoded})
        manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self._kubectl("apply", "--server-side", "--field-manager=slipway", "--force-conflicts", "-f-", stdin=manifest)
        return [f"{each.namespace}/{each.name}" for each in wanted]

    def _databases(self) -> Iterator[_Secret]:
        stored = self._read(self._airflow, "slipway-ledger", "connection")
        ledger = self._database("LEDGER_URL", "The ledger's database", stored)
        password = self._read(self._airflow, "slipway-ledger", "gateway-password") or secrets.token_hex(24)
        yield _Secret(self._airflow, "slipway-ledger", {"connection": ledger, "gateway-password": password})
        url = urlsplit(ledger)
        login = f"{quote(gateway_role(unquote(url.path[1:])), safe='')}:{quote(password, safe='')}"
        narrow = url._replace(netloc=f"{login}@{url.netloc.rpartition('@')[2]}").geturl()
        yield _Secret(self._ours, "slipway-gateway-ledger", {"connection": narrow})
        stored = self._read(self._airflow, "airflow-metadata", "connection")
        airflows = self._database("AIRFLOW_DATABASE_URL", "Airflow's database, which may be the same", stored)
        yield _Secret(self._airflow, "airflow-metadata", {"connection": airflows})

    def _database(self, variable: str, what: str, stored: str) -> str:
        form = "postgresql://user:password@host/database"
        given = self._needed(variable, f"{what}, as {form}", stored)
        try:
            url = urlsplit(given)
            _ = url.port
            is_sound = url.scheme.startswith("postgres") and url.username and url.hostname and url.path[1:]
        except ValueError:
            is_sound = None
        if not is_sound or "password=" in url.query or url.netloc.count("@") > 1:
            remedy = f"Write it as {form}, with any of @ / ? # % in the password percent-encoded."
            raise SlipwayError(Code.INVALID_SUBMISSION, f"{variable} is not such an address.", remedy)
        return given

    def _airflows_keys(self) -> _Secret:
        """They are never made anew: that would fail every running task, and lose what Airflow has encrypted."""
        keys = {
            key: self._read(self._airflow, "airflow-keys", key)
            or base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()
            for key in ("jwt-secret", "api-secret-key", "fernet-key")
        }
        return _Secret(self._airflow, "airflow-keys", keys)

    def _hub(self) -> Iterator[_Secret]:
        settings = self._site.settings
        if "HUB_TOKEN" in self._variables:  # An empty one removes it.
            token = self._variables["HUB_TOKEN"].strip()
        elif (self._ours, settings.hub_secret) in self._stored:
            token = self._read(self._ours, settings.hub_secret, "HF_TOKEN")
        else:
            token = self._ask("The platform's Hugging Face token, if it has one").strip()
        yield _Secret(self._ours, settings.hub_secret, {"HF_TOKEN": token})
        connection = {
            connection_variable(settings.hub_conn_id): json.dumps({"conn_type": "generic", "password": token})
        }
        yield _Secret(self._airflow, "slipway-hub-connection", connection if token else {})

    def _webhook(self) -> Iterator[_Secret]:
        if self._site.settings.webhook_url:
            stored = self._read(self._airflow, "slipway-webhook", "SLIPWAY_WEBHOOK_SECRET")
            value = self._needed("WEBHOOK_SECRET", "The webhook's secret, as whsec_ and a base64 key", stored)
            yield _Secret(self._airflow, "slipway-webhook", {"SLIPWAY_WEBHOOK_SECRET": value})

    def _s3_keys(self) -> Iterator[_Secret]:
        for role in ROLES if self._site.uses_keys else ():
            namespace, name = s3_secret_of(self._site, role)
            data = {
                f"AWS_{part}": self._needed(
                    f"{role.upper()}_{part}", f"The {role} role's {what}", self._read(namespace, name, f"AWS_{part}")
                )
                for part, what in (("ACCESS_KEY_ID", "access key id"), ("SECRET_ACCESS_KEY", "secret access key"))
            }
            yield _Secret(namespace, name, data)

    def _needed(self, variable: str, question: str, stored: str) -> str:
        if not (value := self._variables.get(variable, "").strip() or stored or self._ask(question).strip()):
            remedy = f"Type it when asked, or set {variable}. Nothing was stored."
            raise SlipwayError(Code.INVALID_SUBMISSION, f"This is needed: {question}.", remedy)
        return value

    def _read(self, namespace: str, name: str, key: str) -> str:
        return base64.b64decode(self._stored.get((namespace, name), {}).get(key, "")).decode()
