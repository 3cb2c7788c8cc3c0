"""What `slipway init` writes, and the commands that install it."""

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

import yaml

from slipway import __version__
from slipway.bundled import DEPLOY
from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.installation.rights import Json, policy_of, rights_of
from slipway.installation.site import ROLES, Role, Site
from slipway.installation.values import airflow_values, slipway_values

AIRFLOW_CHART_VERSION = "1.22.0"
CHART_VALUES, AIRFLOW_VALUES = "slipway-values.yaml", "airflow-values.yaml"
_IMAGES, _EKS_ROLES = "images.json", "eks-roles.json"
_HEADER = "# Written by `slipway init`. Change the site file, and run that again.\n"
_AIRFLOWS_ACCOUNTS = ("airflow-worker", "airflow-triggerer", "airflow-api-server")


class Step(Frozen):
    purpose: str
    command: str | None
    """None where it depends on the store."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Helm takes more plain words for numbers and booleans than PyYAML does, such as 1e3 and y."""
        style = None if re.fullmatch(r"[A-Za-z][ -~]+", data) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def write_folder(site: Site, folder: Path) -> list[Path]:
    """Returns what it wrote. It replaces an earlier `init`'s files, and leaves any others."""
    policies = {role: policy_for(site, role) for role in ROLES}
    files = {CHART_VALUES: slipway_values(site), AIRFLOW_VALUES: airflow_values(site), _IMAGES: _bake_file(site)}
    files |= {f"policies/{role}.json": policy for role, policy in policies.items()}
    files |= {_EKS_ROLES: _eks_roles(site, policies)} if _makes_roles(site) else {}
    chart, mark = folder / "chart", folder / CHART_VALUES
    try:
        is_ours = mark.exists() and mark.read_bytes().startswith(_HEADER.strip().encode())
        if not is_ours and (taken := [name for name in (*files, _EKS_ROLES, chart.name) if (folder / name).exists()]):
            message = f"{folder} has a {taken[0]} that `slipway init` did not write."
            raise SlipwayError(Code.INVALID_SUBMISSION, message, "Name another folder.")
        (folder / "policies").mkdir(parents=True, exist_ok=True)
        (folder / _EKS_ROLES).unlink(missing_ok=True)
        for name, content in files.items():
            (folder / name).write_text(_text(name, content))
        shutil.rmtree(chart, ignore_errors=True)
        shutil.copytree(DEPLOY / "chart", chart)
    except OSError as error:
        message = f"Could not write {error.filename or folder}: {error.strerror}."
        raise SlipwayError(Code.INVALID_SUBMISSION, message, "Name a folder that you may write to.") from error
    return [chart, *(folder / name for name in files)]


def policy_for(site: Site, role: Role) -> Json:
    return policy_of(rights_of(role, site.settings, create_buckets=site.create_buckets), site.settings)


def _text(name: str, content: Json) -> str:
    if name.endswith(".json"):
        return json.dumps(content, indent=2) + "\n"
    return _HEADER + yaml.dump(content, Dumper=_Dumper, sort_keys=False, width=float("inf"))


def _makes_roles(site: Site) -> bool:
    return not (site.uses_keys or site.s3_roles)


def _bake_file(site: Site) -> Json:
    """For `docker buildx bake`. An image that the site names itself is not built."""
    targets = {
        role: {
            "context": ".",
            "dockerfile": "Dockerfile" if role == "airflow" else f"include/{role}/Dockerfile",
            "platforms": ["linux/amd64"],
            "tags": [site.image(role)],
        }
        for role in ROLES
        if role != "inspector" and f"{role}_image" not in site.given
    }
    return {"group": {"default": {"targets": list(targets)}}, "target": targets}


def _eks_roles(site: Site, policies: dict[Role, Json]) -> Json:
    """A CloudFormation template that gives each service account its role, by EKS Pod Identity."""
    trust = {
        "Effect": "Allow",
        "Principal": {"Service": "pods.eks.amazonaws.com"},
        "Action": ["sts:AssumeRole", "sts:TagSession"],
    }
    resources: Json = {}
    for role, policy in policies.items():
        resources[role.title()] = {
            "Type": "AWS::IAM::Role",
            "Properties": {
                "AssumeRolePolicyDocument": {"Version": "2012-10-17", "Statement": [trust]},
                "Policies": [{"PolicyName": "s3", "PolicyDocument": policy}],
            },
        }
        for number, (namespace, account) in enumerate(_accounts(site, role), 1):
            resources[f"{role.title()}Account{number}"] = {
                "Type": "AWS::EKS::PodIdentityAssociation",
                "Properties": {
                    "ClusterName": {"Ref": "Cluster"},
                    "Namespace": namespace,
                    "ServiceAccount": account,
                    "RoleArn": {"Fn::GetAtt": [role.title(), "Arn"]},
                },
            }
    return {"Parameters": {"Cluster": {"Type": "String"}}, "Resources": resources}


def _accounts(site: Site, role: Role) -> list[tuple[str, str]]:
    if role == "airflow":
        return [(site.airflow_namespace, account) for account in _AIRFLOWS_ACCOUNTS]
    account = "slipway-gateway" if role == "gateway" else getattr(site.settings, f"{role}_service_account")
    return [(site.settings.namespace, account)]


def helm_arguments(site: Site, folder: Path) -> list[str]:
    """They install and upgrade, and adopt the namespace and whatever `kubectl apply` made."""
    release = ["upgrade", "--install", "slipway", str(folder / "chart"), "-n", site.settings.namespace]
    return [*release, "-f", str(folder / CHART_VALUES), "--take-ownership", "--force-conflicts", "--timeout", "20m"]


def remaining_steps(site: Site, site_file: Path, folder: Path) -> list[Step]:
    admin, airflow = site.settings.admins[0], site.airflow_namespace
    release = "upgrade --install airflow airflow --repo https://airflow.apache.org --version " + AIRFLOW_CHART_VERSION
    names = [f"--{field}={admin}" for field in ("username", "firstname", "lastname", "email")]
    commands = {
        f"Build and push the images, from the root of a checkout of Slipway {__version__}": shlex.join(
            ["docker", "buildx", "bake", "-f", str(folder / _IMAGES), "--push"]
        ),
        **_identity_step(site, folder),
        "Store the databases' addresses and the other secrets, which it asks for": shlex.join(
            ["slipway", "secrets", str(site_file)]
        ),
        "Install Slipway, which migrates the ledger": shlex.join(["helm", *helm_arguments(site, folder), "--wait"]),
        "Install Airflow": shlex.join(
            ["helm", *release.split(), "-n", airflow, "-f", str(folder / AIRFLOW_VALUES), "--timeout", "20m"]
        ),
        "Make the first user, once": f"kubectl -n {airflow} exec -it deploy/airflow-api-server -- "
        + shlex.join(["airflow", "users", "create", "--role=Admin", *names]),
        "Check it all": f"kubectl -n {airflow} exec airflow-worker-0 -- slipway doctor",
    }
    return [Step(purpose=purpose, command=command) for purpose, command in commands.items()]


def _identity_step(site: Site, folder: Path) -> dict[str, str | None]:
    if not _makes_roles(site):
        what = "Make a key in your store for" if site.uses_keys else "Give the role of its name in `s3_roles`"
        return {f"{what} each policy in {folder / 'policies'}": None}
    cluster = site.eks_cluster or "$CLUSTER"
    stack = f"slipway-{cluster.replace('_', '-')}-{site.settings.namespace}".removesuffix("-slipway")
    template = shlex.quote(str(folder / _EKS_ROLES))
    purpose = "Make the IAM roles" + ("" if site.eks_cluster else ", with your EKS cluster's name in CLUSTER")
    return {
        purpose: f"aws cloudformation deploy --template-file {template} --stack-name {stack} "
        f"--parameter-overrides Cluster={cluster} --capabilities CAPABILITY_IAM"
    }
