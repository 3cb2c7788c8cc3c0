from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from slipway.core.dags import DEPLOY_DAG
from slipway.ledger.database import Ledger
from slipway.serving.service import QueueLimits
from slipway.settings import Settings
from slipway.submission.model import Policy
from tests.support.browser import chromium, visiting
from tests.support.gateway import Door
from tests.support.ledger import admit, deploy
from tests.support.plugin_site import airflows_s3, cluster_of_one_secret, running_site
from tests.support.server_fixtures import new_database
from tests.support.serving import serving_app
from tests.support.sites import keys_of


@pytest.fixture(scope="module")
def site(postgres, hub, minio):
    """With an empty ledger, and a gateway pod. Each has only its own policy's rights in S3."""
    (ledger := Ledger(url := new_database(postgres))).migrate(Policy())
    with (
        pytest.MonkeyPatch.context() as patch,
        cluster_of_one_secret() as cluster,
        running_site(url, hub, cluster, patch) as running,
        Door(ledger) as door,
    ):
        patch.setenv("SLIPWAY_GATEWAY_URL", door.gateway().url)
        patch.setenv("AIRFLOW_CONN_AWS_DEFAULT", airflows_s3(minio.home))
        for name, value in keys_of(minio.home, "gateway", Settings()).items():
            patch.setenv(name, value)
        running.ledger, running.door = ledger, door
        yield running
    ledger.engine.dispose()


@pytest.fixture(scope="module")
def resident(site, tiny_llama):
    """A deployed submission behind the endpoint `chat`, with a real predictor."""
    from slipway_predictor.http.server import app_for
    from tests.support.predicting import spec_of, torch_predictor

    conf = {"submission_id": "resident_v1", "developer_uid": "dev_resident", "endpoint": "chat", "arena": "chat"}
    ticket = deploy(site.ledger, admit(site.ledger, **conf))
    site.airflow("POST", f"dags/{DEPLOY_DAG}/dagRuns", {"dag_run_id": ticket.run_id, "logical_date": None})
    spec = spec_of(max_input_tokens=96, max_output_tokens=6, best_of=2).model_copy(update={"service": "resident-v1"})
    app = app_for(torch_predictor(tiny_llama, spec), spec, 1, QueueLimits(places=8))
    with serving_app(app) as url, site.door.rerouted(ticket.submission_id, url):
        yield SimpleNamespace(id=ticket.submission_id, run_id=ticket.run_id, repo="acme/chat")


@pytest.fixture
def admin(site):
    with site.http_as("admin", "ADMIN") as http:
        yield http


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visitor(browser, site):
    """Gives a user who is logged in, in a tab of their own."""

    def visit(name, role="USER"):
        user = tabs.enter_context(visiting(browser, site, name))
        user.page.context.add_cookies([{"name": "_token", "value": site.token_as(name, role), "url": site.url}])
        return user

    with ExitStack() as tabs:
        yield visit
