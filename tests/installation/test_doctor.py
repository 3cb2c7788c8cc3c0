"""What `slipway doctor` says of each identity, on a real MinIO. `test_on_the_cluster.py` has it with real pods."""

import uuid
from types import SimpleNamespace

import pytest

from slipway.cluster import checks
from slipway.cluster.api import ClusterError
from slipway.cluster.objects.manifests import inference_service
from slipway.core.errors import SlipwayError
from slipway.installation.probe import Gpu, Outcome, try_rights
from slipway.installation.rights import rights_of
from slipway.installation.site import ROLES
from slipway.provider.platform import doctor
from slipway.provider.platform.identities import Identities
from slipway.settings import Settings
from slipway.storage.s3 import S3Store
from tests.support.plans import TICKET, small_plan
from tests.support.sites import s3_as


def hook_with(client, settings):
    return SimpleNamespace(
        settings=settings,
        buckets=[settings.model_bucket, settings.reward_bucket],
        s3=SimpleNamespace(get_conn=lambda: client),
        store=lambda uri: S3Store(client, uri, settings),
    )


def findings(clients, settings):
    identities, found = Identities(hook_with(clients["airflow"], settings), 1), {}
    identities._try_in_pod = lambda role, trial: try_rights(clients[role], trial, settings)
    for role in ROLES:
        try:
            if not identities.check_s3(role).endswith("has its rights."):
                found["untried"] = role
        except SlipwayError as error:
            found[role] = error.message.partition(" lacks ")[2].removesuffix(".")
    return found


@pytest.fixture(scope="module")
def platform(minio):
    models, rewards, team = (f"{name}-{uuid.uuid4().hex[:6]}" for name in ("models", "rewards", "team"))
    for bucket in (models, rewards, team):
        minio.s3.create_bucket(Bucket=bucket)
    minio.s3.put_object(Bucket=team, Key="users/ada/models/chat/config.json", Body=b"{}")
    settings = Settings(model_bucket=models, reward_bucket=rewards, sources=[f"s3://{team}/users/{{user}}/models"])
    return settings, {role: s3_as(minio.home, role, settings) for role in ROLES}


def test_the_policies_pass_and_the_probes_leave_nothing(minio, platform):
    settings, clients = platform
    assert findings(clients, settings) == {}
    for bucket in (settings.model_bucket, settings.reward_bucket):
        assert "Contents" not in minio.s3.list_objects_v2(Bucket=bucket)


@pytest.mark.parametrize("role", ROLES)
def test_each_right_that_a_policy_lacks_is_named_and_no_other(minio, platform, role):
    settings, clients = platform
    for right in rights_of(role, settings):
        found = findings(clients | {role: s3_as(minio.home, role, settings, without=right)}, settings)
        found.pop("untried", None)
        assert found == {role: str(right)}


def test_a_missing_bucket_is_made_or_the_right_to_make_it_is_named(minio):
    settings = Settings(model_bucket=uuid.uuid4().hex, reward_bucket=uuid.uuid4().hex)
    to_create = rights_of("airflow", settings, create_buckets=True)[1]
    with pytest.raises(SlipwayError, match=f"no bucket {settings.reward_bucket}, and s3:CreateBucket"):
        doctor._buckets(hook_with(s3_as(minio.home, "airflow", settings, without=to_create), settings))
    assert settings.reward_bucket in doctor._buckets(hook_with(s3_as(minio.home, "airflow", settings), settings))


def test_a_source_is_read_and_listed_only_under_its_prefix(platform):
    settings, clients = platform
    bucket, inspector = settings.sources[0].split("/")[2], clients["inspector"]
    with pytest.raises(inspector.exceptions.ClientError, match="AccessDenied"):
        inspector.get_object(Bucket=bucket, Key="users/ada/diary")
    with pytest.raises(inspector.exceptions.ClientError, match="AccessDenied"):
        inspector.list_objects_v2(Bucket=bucket, Prefix="payroll/")


def having(outcome, **settings):
    identities = Identities(SimpleNamespace(settings=Settings(**settings)), 1)
    identities._outcomes = dict.fromkeys(ROLES, outcome)
    return identities


@pytest.mark.parametrize(
    ("role", "value"), [("quantizer", "quantizer_image"), ("inspector", "predictor_image"), ("gateway", "registry")]
)
def test_an_image_of_another_version_is_named(role, value):
    with pytest.raises(SlipwayError, match=f"has Slipway 9.9, and Airflow has .*`{value}`"):
        having(Outcome(version="9.9")).check_image(role)


def test_a_gpu_that_is_weaker_than_services_are_sized_for_gives_the_values_to_set():
    a10 = Outcome(gpu=Gpu(name="A10G", memory_gib=22.1, compute_capability=8.6))
    with pytest.raises(SlipwayError, match=r"`gpu_memory_gib: 22` and `gpu_compute_capability: 8\.6`"):
        having(a10).check_gpu()
    assert "A10G" in having(a10, gpu_memory_gib=22, gpu_compute_capability=8.6).check_gpu()
    assert "A10G" in having(a10, predictor_node_selector={"gpu": "h100"}).check_gpu()


# The words are those of Knative's own validation.
@pytest.mark.parametrize(
    ("status", "said", "remedy"),
    [
        (
            400,
            "must not set the field(s): spec.template.spec.securityContext",
            "Enable kubernetes.podspec-securitycontext in",
        ),
        (400, "Persistent volume write support is disabled", "Enable kubernetes.podspec-persistent-volume-write in"),
        (400, "expected 0 <= 900 <= 600: spec.template.spec.timeoutSeconds", "Lower `knative_timeout_s`"),
        (404, "page not found", "Install Knative"),
    ],
)
def test_knatives_refusal_names_what_to_change(status, said, remedy):
    def refuse(_resource, manifest, dry_run):
        assert (dry_run, manifest["spec"]["template"]["spec"]["timeoutSeconds"]) == (True, 900)
        raise ClusterError(status, said)

    settings = Settings(deployment_mode="Knative", knative_timeout_s=900)
    with pytest.raises(SlipwayError) as raised:
        checks.check_knative(
            SimpleNamespace(create=refuse), inference_service("a", small_plan(), "s3://b/c", "", TICKET, settings)
        )
    assert raised.value.remedy.startswith(remedy)
