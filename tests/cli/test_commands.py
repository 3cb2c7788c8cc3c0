import json
import os
import signal
import subprocess
import sys
from itertools import takewhile

import openai
import pytest
from typer.testing import CliRunner

from slipway.cli.main import app
from tests.support.cases import CASES, ROOT
from tests.support.commands import program, run, slipway_json
from tests.support.gateway import chat
from tests.support.models import edit_json

COMMANDS = [command.name for command in app.registered_commands]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_json_and_an_example(command):
    text = CliRunner().invoke(app, [command, "--help"], env={"COLUMNS": "200", "TERM": "dumb"}).output
    assert "Example:" in text
    assert "Print one JSON value" in text


def test_validate_gives_the_verdict_and_its_exit_code():
    code, found = slipway_json("validate", CASES / "bad-placeholder.json")
    assert (code, found.keys(), found["ok"]) == (1, {"ok", "submission", "errors", "warnings"}, False)
    assert found["errors"][0].keys() == {"code", "field", "message"}
    code, found = slipway_json("validate", "-", stdin=(ROOT / "examples/smollm2.yaml").read_text())
    assert (code, found["submission"]["generation_params"]["best_of"]) == (0, 4)


def test_wrong_usage_is_2_and_the_platforms_faults_are_3():
    assert run("slipway", "validate", "no-such-file").returncode == 2
    code, found = slipway_json("status", "x")
    assert (code, "slipway up" in found["failure"]["remedy"]) == (3, True)
    code, found = slipway_json("validate", CASES / "chatml.json", env={"SLIPWAY_MAX_BEST_OF": "many"})
    assert (code, "SLIPWAY_MAX_BEST_OF" in found["failure"]["message"]) == (3, True)


def test_down_without_a_sandbox_makes_none():
    assert slipway_json("down") == (0, {"ok": True})
    assert not os.access(os.environ["SLIPWAY_HOME"], os.F_OK)


@pytest.mark.models
@pytest.mark.extended
def test_preflight_takes_a_hub_repo_or_a_folder(hub, repo):
    code, found = slipway_json(
        "preflight", "-", stdin=f"model_repo: {hub.publish(repo).name}", env={"HF_ENDPOINT": hub.url}
    )
    assert (code, found["ok"]) == (0, True)
    (repo / "tokenizer.json").unlink()
    code, found = slipway_json("preflight", "-", stdin=json.dumps({"model_repo": str(repo)}))
    assert (code, found["errors"][0]["code"]) == (1, "incomplete_repo")


@pytest.mark.models
@pytest.mark.parametrize(
    ("limit", "code", "status"), [(None, 0, "deployed"), pytest.param(1e-6, 1, "failed", marks=pytest.mark.soak)]
)
@pytest.mark.extended
def test_try_goes_the_whole_way_and_leaves_nothing(limit, code, status, tiny_llama, tmp_path):
    conf = {"model_repo": str(tiny_llama), "max_latency_s": limit, "max_output_tokens": 8, "placement": "shared"}
    env = {"TMPDIR": str(tmp_path), "SLIPWAY_MAX_BITS_PER_BYTE": "50", "SLIPWAY_MAX_REPLY_LOSS": "50"}  # It is random.
    (suite := tmp_path / "suite.csv").write_text("input,__expected\nHi,not-contains: a long phrase\nHi,A long phrase\n")
    found, report = slipway_json("try", "-", "--suite", suite, stdin=json.dumps(conf), env=env)
    assert (found, report["status"], report["stress"]["requests"]) == (code, status, 5)
    assert [stage["name"] for stage in report["stages"]] == [
        "preflight",
        "inspect",
        "quantize",
        "deploy",
        "stress_check",
        *([] if code else ["evaluate"]),
    ]
    assert [each["score"] for each in report["evals"]] == ([] if code else [0.5])
    assert (report["builds"][0]["kl"] > 0, report["stress"]["drift"] < 0.01) == (True, True)
    assert "tried_alone" in [warning["code"] for warning in report["warnings"]]
    assert not list(tmp_path.glob("slipway*"))


def test_architectures_lists_the_catalog():
    code, found = slipway_json("architectures")
    assert (code, len(found) >= 90) == (0, True)
    assert {"model_type": "llama", "quantized": True, "on_vllm": "right"} in found
    assert {"model_type": "gpt2", "quantized": False, "on_vllm": "right"} in found


@pytest.mark.models
def test_preflight_inspects_where_transformers_is_installed_and_says_so_where_it_is_not(repo, monkeypatch):
    edit_json(repo / "config.json", hidden_act="nonsense")
    code, found = slipway_json("preflight", "-", stdin=(conf := json.dumps({"model_repo": str(repo)})))
    [error] = found["errors"]
    assert (code, error["code"], error["field"]) == (1, "inconsistent_repo", "model_repo")
    monkeypatch.setitem(sys.modules, "transformers", None)
    found = json.loads(CliRunner().invoke(app, ["preflight", "-", "--json"], input=conf).stdout)
    assert (found["ok"], [warning["code"] for warning in found["warnings"]]) == (True, ["not_inspected"])


@pytest.mark.parametrize(
    ("field", "advice"),
    [
        ("max_tokens: 5", "Did you mean max_output_tokens?"),
        ("system_prompt: Hi", "part of each request"),
        ("adapters: [a/b]", "as model_repo"),
        ("hf_token_secret: my-secret-name", "slipway hub-token set"),
        ("colour: red", "Remove it."),
    ],
)
def test_another_tools_field_gets_what_is_meant_or_no_guess(field, advice):
    done = CliRunner().invoke(app, ["validate", "-", "--json"], input=f"model_repo: a/b\nprofile: w9\n{field}")
    errors = {each["field"]: each["message"] for each in json.loads(done.stdout)["errors"]}
    assert (advice in errors[field.partition(":")[0]], "profile" in errors) == (True, True)


def test_validate_takes_a_fleet_and_names_each_fault_by_its_place(tmp_path):
    assert slipway_json("validate", ROOT / "examples/fleet.yaml")[0] == 0
    (tmp_path / "a.yaml").write_text("model_repo: a/b\nmodel_name: one\n---\nmodel_repo: a/b\nbest_of: many\n")
    (tmp_path / "b.json").write_text('{"model_repo": "a/c", "model_name": "one"}')
    code, found = slipway_json("validate", tmp_path)
    assert (code, [each["ok"] for each in found["submissions"].values()]) == (1, [True, False, False])


def test_the_help_has_a_short_flag_completion_and_plain_switches():
    def shown(*arguments):
        return CliRunner().invoke(app, [*arguments, "-h"], env={"COLUMNS": "200", "TERM": "dumb"}).output

    assert "--install-completion" in shown()
    assert "<bool>" not in shown("submit") + shown()


@pytest.mark.extended
def test_try_keeps_serving_a_folder_for_chat_eval_and_any_client_until_it_is_interrupted(tiny_llama, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (suite := tmp_path / "suite.csv").write_text("input,__expected\nHi,not-contains: a long phrase\n")
    (file := tmp_path / "model.yaml").write_text(
        f"model_repo: {os.path.relpath(tiny_llama, tmp_path)}\nmax_output_tokens: 8"
    )
    env = os.environ | {"TMPDIR": str(scratch), "SLIPWAY_MAX_BITS_PER_BYTE": "50", "SLIPWAY_MAX_REPLY_LOSS": "50"}
    command = program("slipway"), "try", file, "--serve", "--json"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as trying:
        try:
            url = json.loads("".join(takewhile("}\n".__ne__, trying.stdout)) + "}")["service"]["url"]
            code, said = slipway_json("chat", url, "Hello", "--temperature", 0)
            assert (code, "Hello" in said["model_input"]) == (0, True)
            assert run("slipway", "chat", url, stdin="Hello\nAgain\n").returncode == 0
            code, found = slipway_json("eval", url, suite)
            assert (code, found["score"]) == (0, 1)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="any") as app:
                assert app.chat.completions.create(**chat("default")).usage.completion_tokens
        finally:
            trying.send_signal(signal.SIGINT)
    assert (trying.returncode, list(scratch.glob("slipway-*"))) == (0, [])
    assert "Could not reach" in run("slipway", "chat", url, "Hello").stderr
