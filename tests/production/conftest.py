import pytest

from slipway.client import Report
from tests.support.cases import CHAT_MODEL, REWARD_MODEL, ROOT, real_model


@pytest.fixture(scope="package")
def deployed(stack, hub):
    """The demo's run of a real chat model, with a real classifier to rank its replies."""
    for name in (CHAT_MODEL, REWARD_MODEL):
        hub.publish(real_model(name), name)
    code, report = stack.command("submit", ROOT / "examples/smollm2.yaml", "--wait")
    assert (code, report["status"], report["failure"]) == (0, "deployed", None)
    yield Report.model_validate(report)
    stack.succeed(stack.client.delete_endpoint("chat"))
    stack.clear_away([report["submission_id"]])
