import json

import pytest

from slipway.cluster.objects.manifests import (
    inference_service,
    inspector_pod,
    quantizer_pod,
    scaling_fields,
    scaling_patch,
)
from slipway.planning.plan import Plan
from slipway.planning.sizing import pin_sizes, size_service
from slipway.serving.service import Replicas
from slipway.settings import Settings
from slipway.submission.intake.validate import validate
from tests.support.cases import case
from tests.support.plans import TICKET, small_plan


def pod(profile="w8a16", **settings):
    return quantizer_pod("p", small_plan(profile=profile).builds[0], "s3://b/k/", TICKET, Settings(**settings))


def service(plan=None, **settings):
    return inference_service("s", plan or small_plan(), "s3://b/spec.json", "token", TICKET, Settings(**settings))


@pytest.mark.parametrize(
    ("manifest", "gpus"),
    [(pod(), "1"), (pod("none"), None), (pod(quantizer_gpus=0), None)],
    ids=["by default", "copying", "by setting"],
)
def test_only_a_pod_that_quantizes_asks_for_a_gpu(manifest, gpus):
    assert manifest["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == gpus


def test_no_text_of_a_submitters_enters_a_manifest():
    submission = validate(case("quoted-stop-words", model_repo="acme/chat"), Settings()).submission
    assert service(small_plan(submission)) == service()


def test_the_hub_token_is_a_reference_and_dollars_stay_dollars():
    variables = {each["name"]: each for each in pod(s3_kms_key_id="a$(B)")["spec"]["containers"][0]["env"]}
    assert variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "slipway-hub"
    assert variables["SLIPWAY_S3_KMS_KEY_ID"]["value"] == "a$$(B)"


@pytest.mark.parametrize("role", ["quantizer", "predictor"])
def test_placement_and_labels_are_settings(role):
    placement = {"node_selector": {"pool": "gpu"}, "tolerations": [{"key": "gpu"}], "priority_class": "low"}
    settings = {f"{role}_{name}": value for name, value in placement.items()}
    manifest = (pod if role == "quantizer" else service)(labels={"team": "x", "slipway/attempt": "9"}, **settings)
    spec, labels = manifest["spec"].get("predictor", manifest["spec"]), manifest["metadata"]["labels"]
    assert [spec["nodeSelector"], spec["tolerations"], spec["priorityClassName"]] == list(placement.values())
    assert (labels["team"], labels["slipway/attempt"], spec["automountServiceAccountToken"]) == ("x", "2", False)


def test_knative_gets_no_field_that_it_refuses_and_the_longest_timeout_that_it_allows():
    standard, knative = (
        service(deployment_mode=mode, cache_claim="cache")["spec"]["predictor"] for mode in ("Standard", "Knative")
    )
    assert standard["securityContext"].keys() - knative["securityContext"].keys() == {"fsGroupChangePolicy"}
    assert (knative["timeout"], "timeout" in standard) == (600, False)


def test_the_gates_load_changes_neither_the_batch_nor_the_queue():
    usual, heavy = (set(service(concurrency=n)["spec"]["predictor"]["containers"][0]["args"]) for n in (2, 64))
    assert (heavy - usual, {"--batch=1024", "--queue=1024"} <= usual) == ({"--concurrency=64"}, True)


def test_knative_mode_waits_as_long_as_slipway_does():
    manifest = service(deployment_mode="Knative", min_replicas=2)
    assert manifest["metadata"]["annotations"]["serving.kserve.io/deploymentMode"] == "Knative"
    assert int(manifest["metadata"]["annotations"]["serving.knative.dev/progress-deadline"][:-1]) > 7200 + 1200
    assert (manifest["spec"]["predictor"]["minReplicas"], manifest["spec"]["predictor"]["maxReplicas"]) == (
        1,
        1,
    )  # Until the gate.
    assert "terminationGracePeriodSeconds" not in manifest["spec"]["predictor"]
    assert "PYTHONPATH" not in json.dumps(manifest)  # KServe's webhook refuses it.


def test_labels_and_annotations_go_to_their_role_and_only_quantizers_ask_not_to_be_evicted():
    settings = {"annotations": {"all": "1"}, "quantizer_labels": {"queue": "q"}, "predictor_annotations": {"p": "2"}}
    quantizer, predictor = pod(**settings)["metadata"], service(**settings)["spec"]["predictor"]
    assert quantizer["annotations"].items() >= {"all": "1", "karpenter.sh/do-not-disrupt": "true"}.items()
    assert predictor["annotations"] == {"all": "1", "p": "2", "slipway/run": "run"}
    assert ("queue" in quantizer["labels"], "queue" in predictor["labels"]) == (True, False)


@pytest.mark.parametrize(("mode", "domain"), [("Standard", "kserve.io"), ("Knative", "knative.dev")])
def test_a_service_is_cluster_local_unless_a_setting_says_otherwise(mode, domain):
    labels = service(deployment_mode=mode)["metadata"]["labels"]
    assert labels.pop(f"networking.{domain}/visibility") == "cluster-local"
    assert labels == service(deployment_mode=mode, cluster_local=False)["metadata"]["labels"]


def test_a_pinned_plan_gets_the_pods_that_were_checked_but_todays_deadline():
    checked = Plan.model_validate_json(pin_sizes(small_plan(), Settings()).model_dump_json())
    changed = {"predictor_device": "cpu", "predictor_cpus": 1, "quantizer_gpus": 0, "gpu_memory_gib": 1e-6}
    assert service(checked, **changed) == service()
    assert quantizer_pod("p", checked.builds[0], "s3://b/k/", TICKET, Settings(**changed)) == pod()
    slow = Settings(min_transfer_mb_s=0.001)
    assert size_service(checked, slow).running_s > size_service(checked, Settings()).running_s


def test_an_inspector_runs_the_predictors_image_with_no_gpu_and_no_access_to_s3():
    build = small_plan().builds[0].model_copy(update={"base_repo": "acme/base", "base_commit": "b" * 40})
    settings = Settings(predictor_image="serving:1", predictor_s3_secret="s3", quantizer_s3_secret="s3")
    spec = inspector_pod("p", small_plan().model_copy(update={"builds": (build,)}), "model", TICKET, settings)["spec"]
    [container] = spec["containers"]
    assert (container["image"], spec["serviceAccountName"], "envFrom" in container) == ("serving:1", "default", False)
    assert container["resources"]["limits"].keys() == {"memory"}
    assert {"--base-repo=acme/base", f"--base-revision={'b' * 40}"} <= set(container["args"])
    assert container["args"][-3:] == ["--vllm-window=1088", "--vllm-gpus=1", "--vllm-plan-for=1"]


def test_a_service_scales_on_open_requests_wherever_it_can():
    knative, keda = service(deployment_mode="Knative"), service(prometheus_url="http://prometheus")
    assert knative["spec"]["predictor"]["scaleMetric"] == "concurrency"
    assert keda["metadata"]["annotations"]["serving.kserve.io/autoscalerClass"] == "keda"
    assert "scaleMetric" not in keda["spec"]["predictor"]  # KServe's webhook refuses it with KEDA.
    fields = scaling_fields("s", Replicas(min=2, max=4), 16, Settings(prometheus_url="http://prometheus"))
    [metric] = scaling_patch(keda, fields)["spec"]["predictor"]["autoScaling"]["metrics"]
    assert metric["external"]["target"]["value"] == "11"
    # One that was made without KEDA would be refused its metric.
    assert scaling_patch(service(), fields) == {"spec": {"predictor": {"minReplicas": 2, "maxReplicas": 4}}}


def test_under_knative_the_headroom_is_left_once():
    settings = Settings(deployment_mode="Knative")
    assert scaling_fields("s", Replicas(), 16, settings)["scaleTarget"] == 16  # Knative takes 70% of it.
