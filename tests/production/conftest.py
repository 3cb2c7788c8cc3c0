import pytest

from slipway.client import Report
from tests.support.cases import CHAT_MODEL, REWARD_MODEL, ROOT, real_model
from tests.support.commands import slipway_json
from tests.support.stack import SETTINGS, Stack


@pytest.fixture(scope="package")
def stack(servers, hub, tmp_path_factory):
    """A sandbox that the command has set up from the Helm values."""
    stack = Stack(tmp_path_factory.mktemp("production"), SETTINGS | {"HF_ENDPOINT": hub.url}, production=True)
    env = stack.environment | {"SLIPWAY_HOME": str(stack.home.path)}
    try:
        code, printed = slipway_json("up", "--production", env=env)
        assert code == 0, printed
        stack.connect()
        assert printed == stack.exports
        with stack.client:
            yield stack
    finally:
        slipway_json("down", env=env)


@pytest.fixture(scope="package")
def deployed(stack, hub):
    """The demo's first run: a real chat model, with a real classifier to rank its replies."""
    for name in (CHAT_MODEL, REWARD_MODEL):
        hub.publish(real_model(name), name)
    code, report = slipway_json("submit", ROOT / "examples/smollm2.yaml", "--wait", env=stack.exports)
    assert (code, report["status"], report["failure"]) == (0, "deployed", None)
    return Report.model_validate(report)
