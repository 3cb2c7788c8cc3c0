"""Real clients on their defaults, against a real model that a run has deployed. `make clients` runs these."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.cases import ROOT, real_model

pytestmark = pytest.mark.clients

MODEL = "ibm-granite/granite-4.0-350m"  # The smallest that we know with tools in its template.
BIN = ROOT / ".clients/bin"


@pytest.fixture(scope="module")
def deployed(stack, plain, hub):
    with stack.tidying():
        conf = {"profile": "none", "max_input_tokens": 1024, "max_output_tokens": 64}
        yield stack.deploy(hub.publish(real_model(MODEL)), temperature=0, best_of=1, **conf)


@pytest.fixture
def run(stack, deployed, tmp_path):
    access = {"OPENAI_BASE_URL": f"{deployed.service.url}/v1", "OPENAI_API_KEY": stack.key}
    offline = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}

    own = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "NODE_PATH": str(BIN.parent / "node_modules")}

    def run(*command):
        environment = os.environ | access | offline | own
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout

    return run


def printed(run, name, *arguments):
    return json.loads(run("python", Path(__file__).parent / f"programs/with_{name}.py", *arguments).splitlines()[-1])


def test_the_report_says_what_the_model_can_do(deployed):
    assert (deployed.abilities.auto_tools, deployed.abilities.tool_format) == (True, "hermes")


def test_langchain_binds_tools_and_gets_structured_output(run):
    found = printed(run, "langchain")
    assert [(call["name"], call["args"]) for call in found["calls"]] == [("get_weather", {"city": "Oslo"})]
    assert found["cities"][0] == "Paris"


def test_an_agent_calls_its_tool_and_gives_its_output_type(run):
    assert printed(run, "agents") == {"asked": ["Oslo"], "degrees": 17}


def test_pydantic_ai_calls_a_nested_tool_and_gives_its_output_type(run):
    assert printed(run, "pydantic_ai") == {"asked": ["Oslo"], "degrees": 17}


def test_vercels_sdk_streams_a_nested_tools_call_and_typed_output(run):
    found = run("node", Path(__file__).parent / "programs/with_vercel.cjs")
    assert json.loads(found.splitlines()[-1]) == {"asked": ["Oslo"], "degrees": 17}


def test_lm_eval_scores_as_its_own_back_end_does(run):
    found = printed(run, "lm_eval", real_model(MODEL))
    assert found["api"] == found["hf"] | {"logprobs": pytest.approx(found["hf"]["logprobs"], abs=1e-3)}


def test_a_suite_gets_the_scores_that_lm_eval_gives_the_same_service(run, stack, deployed, tmp_path):
    pairs = [(2, 2), (7, 5), (3, 9), (10, 10), (8743, 9689), (58_217, 77_964)]
    cases = ({"input": f"What is {a} times {b}? Reply with only the number.", "expected": str(a * b)} for a, b in pairs)
    (suite := tmp_path / "products.jsonl").write_text("\n".join(map(json.dumps, cases)))
    code, found = stack.command("eval", deployed.submission_id, suite)
    theirs = printed(run, "lm_eval_chat", suite)
    assert [each.score for each in stack.client.cases(stack.client.evaluations(deployed.submission_id)[0])] == theirs
    assert (code, found["score"], set(theirs)) == (0, pytest.approx(sum(theirs) / len(theirs), abs=1e-6), {0, 1})


def test_guidellm_gets_as_many_tokens_as_it_asks_for(run, stack, deployed, tmp_path):
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={deployed.service.url},api_key={stack.key}",
        f"--tokenizer=kind=hf_auto,model={real_model(MODEL)}",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "--profile=kind=synchronous",
        "--constraint=kind=max_requests,count=3",
        "--output=kind=json,path=found.json",
    )
    [requests] = (each["requests"] for each in json.loads((tmp_path / "found.json").read_text())["benchmarks"])
    assert ([each["output_tokens"] for each in requests["successful"]], requests["errored"]) == ([16] * 3, [])
