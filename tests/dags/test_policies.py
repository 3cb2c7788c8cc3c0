"""Policies that hold for every DAG."""

import subprocess
import sys

import pytest
from airflow.dag_processing.dagbag import DagBag
from airflow.providers.amazon.aws.operators.s3 import S3CreateObjectOperator, S3DeleteObjectsOperator
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk.definitions.param import process_params

from slipway.bundled import DAGS
from slipway.chat.formatter import Formatter
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Submission
from tests.support.cases import case


@pytest.fixture(scope="module")
def dags():
    bag = DagBag(DAGS)
    assert bag.import_errors == {}
    return bag.dags


@pytest.fixture
def deploy(dags):
    return dags["deploy_submission"]


def test_every_dag_is_documented_unpaused_and_times_out_by_task(dags):
    assert dags.keys() == {file.stem for file in DAGS.glob("*.py")}
    assert len(dags) == 7
    for dag in dags.values():
        assert dag.doc_md
        assert (dag.is_paused_upon_creation, dag.dagrun_timeout, dag.render_template_as_native_obj) == (
            False,
            None,
            False,
        )
        for task in dag.tasks:
            assert task.execution_timeout, task
            assert task.retries, task
            assert [link.name for link in task.operator_extra_links] == ["Slipway report"], task


def test_the_graph_is_the_designs(deploy):
    assert [task.task_id for task in deploy.topological_sort()] == [
        *(
            "admit",
            "preflight",
            "inspect",
            "create_buckets",
            "quantize",
            "upload_spec",
            "deploy",
            "stress_check",
            "evaluate",
            "publish",
        ),
        *("settle", "delete_service", "release_builds", "delete_objects", "record_teardown", "verdict"),
    ]
    task = deploy.task_dict
    setups = {name for name in task if task[name].is_setup}
    assert setups == {"admit", "preflight", "inspect", "create_buckets", "quantize", "upload_spec", "deploy"}
    assert task["settle"].is_teardown
    assert task["settle"].upstream_task_ids == setups | {"publish"}
    assert task["delete_service"].trigger_rule == "one_failed"
    assert (task["verdict"].on_failure_fail_dagrun, task["verdict"].returns_dag_result) == (True, True)


def test_the_dag_keeps_to_the_brief(deploy):
    def kind(task_id):
        return getattr(task := deploy.task_dict[task_id], "operator_class", type(task))

    assert issubclass(kind("quantize"), KubernetesPodOperator)
    assert issubclass(kind("upload_spec"), S3CreateObjectOperator)
    assert issubclass(kind("delete_objects"), S3DeleteObjectsOperator)
    for task_id, name in (("deploy", "DeployOperator"), ("stress_check", "StressCheckOperator")):
        assert (kind(task_id).__name__, kind(task_id).__module__.partition(".")[0]) == (name, "slipway")
    branch = deploy.task_dict["delete_service"]
    assert branch.trigger_rule == "one_failed"
    assert {"delete_objects", "record_teardown"} <= branch.get_flat_relative_ids(upstream=False)


def test_the_form_has_every_field_and_leaves_all_judging_to_admit(deploy):
    fields = {*Submission.model_fields, *GenerationParams.model_fields, *Formatter.model_fields}
    fields -= {
        "applied_from",
        "generation_params",
        "auto_profile",
        "native",
    }  # The last two are values of profile and formatter.
    assert set(deploy.params) == fields
    assert all(deploy.params.get_param(name).description for name in fields)
    for conf in ({}, case("bad-placeholder"), *(dict.fromkeys(fields, odd) for odd in (1.5, True, [], {}, "", None))):
        assert process_params(deploy, deploy.task_dict["admit"], conf, suppress_exception=False).keys() >= fields


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("slipway.web.plugin", {"torch", "transformers"}),
        ("slipway.cli.main", {"airflow", "torch", "httpx", "numpy", "sqlalchemy"}),
        (
            "slipway.client, slipway.cli.trial, slipway_quantizer.cli, slipway_predictor.startup",
            {"airflow", "torch"},
        ),
    ],
)
def test_each_role_imports_only_what_it_needs(modules, absent):
    program = f"import sys, {modules}; print(*sys.modules)"
    assert not absent & set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_a_run_that_is_further_along_goes_first_and_freeing_a_gpu_before_all(deploy):
    order = [task.task_id for task in deploy.topological_sort()][:12]
    weights = [deploy.task_dict[name].priority_weight for name in order]
    assert (order[-1], weights) == ("delete_service", sorted(set(weights)))
