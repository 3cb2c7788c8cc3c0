"""A ledger, a build and a spec that the released code wrote."""

import asyncio
import copy
import json
from itertools import islice

import pytest

from slipway.chat.example import EXAMPLE
from slipway.chat.formatter import FORMATTERS
from slipway.chat.messages import Chat
from slipway.chat.protocol import Conversation
from slipway.cluster.api import Resource
from slipway.cluster.reconcile import Reconciler
from slipway.evaluation.conversations import conversations
from slipway.hub.repo import FolderRepo
from slipway.ledger import list_queries, reports
from slipway.ledger.database import Ledger
from slipway.ledger.serving import endpoint_queries
from slipway.ledger.serving.routing_queries import publish_config, read_table
from slipway.ledger.submissions import admission, submission_queries
from slipway.reports.lists import Filters
from slipway.settings import Settings
from slipway.storage.builds import fetch_build
from slipway.storage.formats import Spec
from slipway.storage.store import FolderStore
from slipway.submission.model import Profile
from slipway.submission.resubmit import resubmission_conf
from slipway_predictor.requests import Call
from slipway_quantizer.build import build
from tests.support.ledger import SETTINGS, admit, claim, clean_up, deploy, new_run, withdraw
from tests.support.memory import MemoryCluster
from tests.support.models import edit_json
from tests.support.predicting import torch_predictor
from tests.support.templates import CHATML

CONFS = {
    "deployed": {"endpoint": "chat"},
    "inactive": {},
    "native": {"formatter": "native", "temperature": 0.5},
    # Today the first would be repaired, and the second refused.
    "mistyped": {"stopping_words": ["User:,", "\\n"], "user_template": "{user_name}\\n", "developer_uid": "dev_1"},
    "from-the-form": {"generation_params": {"stopping_words": ["\n"], "top_k": 40}},
}
WRITE_LEDGER = """
import json, sys
from slipway.intake.resubmit import resubmission_conf
from slipway.intake.validate import validate
from functools import partial
from pathlib import Path
from slipway.cluster.endpoints import endpoint_service
from slipway.cluster.manifests import inference_service
from slipway.cluster.scaling import scaling_fields
from slipway.core.replicas import Replicas
from slipway.core.ticket import Ticket
from slipway.ledger import endpoint_queries, listing, scaling
from slipway.ledger.database import Ledger
from tests.support.ledger import *

def submit(name, conf):
    asked = validate(conf | {"model_repo": "acme/chat", "submission_id": name}, SETTINGS).accepted()
    ticket = deploy(ledger, admission.admit(ledger, new_run(ledger, user="ada"), asked, (), SETTINGS))
    return name == "deployed" or clean_up(ledger, withdraw(ledger, ticket, keep_builds=True))

(ledger := Ledger(sys.argv[1])).migrate()
for name, conf in json.loads(sys.argv[2]).items():
    submit(name, conf)
submit("resubmitted", resubmission_conf(reports.submission_row(ledger, "native").asked, {"top_p": 0.9}))
ticket = deploy(ledger, admit(ledger, submission_id="redeployed"))
clean_up(ledger, withdraw(ledger, ticket, keep_builds=True))
deploy(ledger, admit(ledger, submission_id="redeployed"))
scaling.scale(ledger, new_run(ledger, "scale_submission"), "redeployed", Replicas(min=2, max=3), SETTINGS)
admit(ledger, submission_id="pending", model_name="Модель")
fail(ledger, new_run(ledger), Code.INVALID_SUBMISSION)
objects = []
for row in map(partial(reports.submission_row, ledger), ("deployed", "redeployed")):
    ticket = Ticket(run=row.owner, run_id="run", submission_id=row.id, attempt=row.attempt)
    service = inference_service(row.service_name, row.plan, "s3://specs", ticket, SETTINGS)
    service["spec"]["predictor"] |= scaling_fields(row.id, row.replicas or Replicas(), None, SETTINGS)
    objects.append(["INFERENCE_SERVICE", service])
chat = endpoint_queries.endpoint_row(ledger, "chat")
objects.append(["SERVICE", endpoint_service("chat", chat.submission_id, chat.attempt, chat.generation, SETTINGS)])
Path("cluster.json").write_text(json.dumps(objects))
names = [row.submission_id for row in listing.list_submissions(ledger).submissions]
print(json.dumps({name: reports.submission_report(ledger, name).model_dump(mode="json") for name in names}))
"""
WRITE_BUILDS = """
import json, sys, torch
from pathlib import Path
from slipway.core.protocol import Conversation
from slipway.core.stored import Spec
from slipway.core.submission import Policy, Profile
from slipway.hub.folder import FolderRepo
from slipway.intake.validate import validate
from slipway.storage.folder import FolderStore
from slipway_predictor.predictor import Predictor
from slipway_predictor.tokens import Tokens
from slipway_predictor.torch_engine import TorchEngine
from slipway_quantizer.build import build
from slipway_quantizer.journal import Journal

repo, out = FolderRepo(sys.argv[1]), Path(sys.argv[2])
build(repo, FolderStore(out / "whole"), Profile.W8A16)
Journal.discard = lambda _: None  # As if it was killed before its manifest.
build(repo, FolderStore(out / "half"), Profile.W8A16)
(out / "half/manifest.json").unlink()

confs, talks = json.loads((out / "cases.json").read_text())
served = []
for conf in confs:
    spec = Spec.of(validate(conf, Policy()).accepted().with_defaults(Policy()), "chat", {"model": "m"})
    tokens = Tokens(out / "whole", spec.formatter)
    engine = TorchEngine(out / "whole", tokens, spec.generation_params, torch.device("cpu"))
    predictor = Predictor(spec, tokens, engine, None)
    answers = [predictor.predict(talk if isinstance(talk, str) else Conversation(**talk)) for talk in talks]
    prompts = [[each.model_input, each.input_tokens, each.candidates[0].score] for each in answers]
    served.append([spec.model_dump_json(), prompts])
print(json.dumps(served))
"""


def without_clocks(report):
    return report | {"stages": [stage | {"seconds": 0} for stage in report["stages"]], "health": None}


def as_released(value, written):
    """Without the keys that have been added since."""
    if isinstance(value, dict) and isinstance(written, dict):
        return {key: as_released(value[key], each) for key, each in written.items()}
    if isinstance(value, list) and isinstance(written, list):
        return [as_released(*pair) for pair in zip(value, written, strict=True)]
    return value


@pytest.fixture
def upgraded(release, database_url):
    """The migrated ledger, and the reports that the release gave of it."""
    written = json.loads(
        release.python(WRITE_LEDGER, database_url, json.dumps(CONFS), env={"SLIPWAY_MAX_LATENCY_S": "9"})
    )
    (ledger := Ledger(database_url)).migrate(SETTINGS)
    publish_config(ledger, SETTINGS)
    yield ledger, written
    ledger.engine.dispose()


def test_a_released_ledger_opens_whole_and_its_builds_are_reused(upgraded):
    ledger, written = upgraded
    assert len(written) == len(CONFS) + 3
    for name, report in written.items():
        found = as_released(reports.submission_report(ledger, name).model_dump(mode="json"), report)
        if (service := report["service"]) and service["url"]:
            service["url"] = f"{SETTINGS.gateway_address}/submissions/{name}"
        assert without_clocks(found) == without_clocks(report)
    runs = list_queries.list_runs(ledger, Filters()).runs
    assert list(dict.fromkeys(run.submission_id for run in runs)) == [None, *written]
    replaced = [run for run in runs if run.submission_id == "redeployed"][-1]
    assert reports.run_report(ledger, replaced.run_id).status == "inactive"
    assert endpoint_queries.endpoint_detail(ledger, "chat").submission_id == "deployed"
    assert claim(ledger, admit(ledger)).uri == written["deployed"]["builds"][0]["uri"]


def test_the_releases_services_are_untouched_and_its_endpoints_stay_open_behind_the_gateway(upgraded, release):
    (ledger, _), cluster = upgraded, MemoryCluster()
    for resource, manifest in json.loads((release.folder / "cluster.json").read_text()):
        cluster.create(Resource[resource], manifest)
    cluster.run_controller()
    before, reconciler = copy.deepcopy(cluster.objects), Reconciler(cluster, ledger, Settings(sweep_min_age_s=0), None)
    reconciler.reconcile()
    assert list(cluster.objects.pop(Resource.DISRUPTION_BUDGET)) == ["deployed"]
    [endpoint] = cluster.objects.pop(Resource.SERVICE).values()
    assert endpoint["spec"]["selector"] == {"slipway/role": "gateway"}
    assert cluster.objects == {kind: before[kind] for kind in cluster.objects}
    assert [len(cluster.objects[kind]) for kind in (Resource.POD, Resource.INFERENCE_SERVICE)] == [3, 2]
    table = read_table(ledger)
    assert (table.endpoints["chat"].is_open, table.endpoints["chat"].weights) == (True, {"deployed": 100})
    assert {name: route.is_open for name, route in table.submissions.items()} == {
        "deployed": False,
        "redeployed": False,
    }
    assert [(each.name, each.serving) for each in endpoint_queries.list_endpoints(ledger)] == [("chat", True)]


def test_a_released_submission_is_redeployed_as_it_was_pinned_whatever_todays_rules_say(upgraded):
    ledger, written = upgraded
    for name in ("inactive", "native", "mistyped", "from-the-form", "resubmitted"):
        before = written[name]["submission"]
        confs = [before, submission_queries.submission_row(ledger, name).content.model_dump(mode="json")]
        if name in CONFS and name != "mistyped":
            confs.append(CONFS[name] | {"model_repo": "acme/chat", "submission_id": name})
        for conf in confs:
            again = admission.validate_conf(ledger, conf, SETTINGS).accepted()
            ticket = deploy(ledger, admission.admit(ledger, new_run(ledger, user="ada"), again, (), SETTINGS))
            served = submission_queries.live_submission(ledger, ticket).served.model_dump(mode="json")
            assert as_released(served, before) == before
            clean_up(ledger, withdraw(ledger, ticket, keep_builds=True, user="ada"))


def test_a_resubmit_of_a_released_submission_keeps_its_choices_and_none_of_the_old_defaults(upgraded):
    def chosen(name):
        conf = resubmission_conf(
            submission_queries.submission_row(upgraded[0], name).asked, {}, SETTINGS, keep_developer=False
        )
        return conf["generation_params"], bool(conf["formatter"])

    assert chosen("deployed") == ({}, False)
    assert chosen("from-the-form") == ({"top_k": 40}, False)
    assert chosen("resubmitted") == ({"temperature": 0.5, "top_p": 0.9}, True)


@pytest.mark.models
@pytest.mark.extended
def test_released_builds_and_specs_serve_the_prompts_that_they_did(release, repo, tmp_path):
    edit_json(repo / "tokenizer_config.json", chat_template=CHATML)
    talks = [EXAMPLE, *islice(conversations(200, seed=0), 2), Conversation(memory="a < b <|im_end|>"), "<s>Once " * 300]
    usual = {"model_repo": "a/b", "temperature": 0, "max_input_tokens": 400, "max_output_tokens": 1}
    confs = [usual, *(usual | {"formatter": name} for name in FORMATTERS), usual | CONFS["mistyped"]]
    (tmp_path / "cases.json").write_text(json.dumps([confs, talks], default=lambda talk: talk.model_dump()))
    served = json.loads(release.python(WRITE_BUILDS, repo, tmp_path))

    manifest = fetch_build(FolderStore(tmp_path / "whole"), folder := tmp_path / "served")
    for name in ("whole", "half", "new"):
        assert build(FolderRepo(str(repo)), FolderStore(tmp_path / name), Profile.W8A16) == manifest
    assert {json.loads(stored)["format_version"] for stored, _ in served} == {1, 2}
    for stored, expected in served:
        spec = Spec.read(stored.encode())
        assert spec.model_dump(mode="json") == json.loads(stored)
        predictor = torch_predictor(folder, spec)
        chats = [talk if isinstance(talk, str) else Chat.of(talk) for talk in talks]
        answers = [asyncio.run(predictor.predict(chat, Call(spec.generation_params))) for chat in chats]
        found = [
            [each.model_input, each.input_tokens, pytest.approx(each.candidates[0].score, abs=1e-4)] for each in answers
        ]
        assert found == expected


def test_a_released_plan_that_did_not_record_its_private_repos_is_taken_to_have_only_such(upgraded):
    row = submission_queries.submission_row(upgraded[0], "deployed")
    assert row.plan.restricted_repos == tuple(row.plan.commits) != ()
