"""Real servers. A test asks for only those that it needs: Postgres, MinIO, or a whole sandbox."""

import base64
import os
import signal
import socket
import threading
import uuid
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import boto3
import psycopg
import pytest

from slipway.client import Started
from slipway.ledger.database import Ledger
from slipway.ledger.serving.routing_queries import publish_config
from slipway.settings import Settings
from slipway.submission.model import Policy
from slipway_sandbox import processes
from slipway_sandbox import servers as components
from slipway_sandbox.home import Home
from slipway_sandbox.installer import NoBuildsError, install_servers
from tests.support.cases import CHAT_MODEL, ROOT
from tests.support.commands import slipway_json
from tests.support.hub import TOKEN
from tests.support.serving import serving
from tests.support.stack import SETTINGS, running_stack

SANDBOX, RUNNING = pytest.StashKey(), pytest.StashKey()


@pytest.fixture(scope="session")
def servers():
    try:
        install_servers()
    except NoBuildsError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(error.message)


@contextmanager
def running_alone(server, folder):
    component = server(home := Home(folder))
    processes.start(home, component)
    try:
        processes.await_ready(home, component)
        yield home
    finally:
        processes.stop(home, component.name, stop_signal=signal.SIGINT)


@pytest.fixture(scope="session")
def postgres(servers, tmp_path_factory):
    with running_alone(components.postgres, tmp_path_factory.mktemp("postgres")) as home:
        with psycopg.connect(home.database_url("postgres"), autocommit=True) as server:
            server.execute("ALTER SYSTEM SET fsync = off")
            server.execute("SELECT pg_reload_conf()")
        yield home


def new_database(postgres, template="template1", name=None):
    name = name or f"ledger_{uuid.uuid4().hex}"
    with psycopg.connect(postgres.database_url("postgres"), autocommit=True) as server:
        server.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        server.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        server.execute(f"ALTER DATABASE {name} SET synchronous_commit = off")
    return postgres.database_url(name)


@pytest.fixture
def database_url(postgres):
    """Of a new, empty database."""
    return new_database(postgres)


@pytest.fixture(scope="session")
def migrated(postgres):
    """The name of a database with an empty ledger, which is quicker to copy than to migrate again."""
    (made := Ledger(new_database(postgres))).migrate(Policy())
    publish_config(made, Settings())
    made.engine.dispose()
    return made.engine.url.database


@pytest.fixture(scope="session")
def lasting_ledger(postgres):
    """Its engine keeps the statements that it has compiled, which is most of a short test's work."""
    return Ledger(postgres.database_url("each_tests_own"))


@pytest.fixture
def ledger(postgres, migrated, lasting_ledger):
    new_database(postgres, migrated, lasting_ledger.engine.url.database)
    yield lasting_ledger
    lasting_ledger.engine.dispose()


@pytest.fixture(scope="session")
def minio(servers, tmp_path_factory):
    with running_alone(components.minio, tmp_path_factory.mktemp("minio")) as home:
        env = {name: value for name, value in home.exports().items() if name.startswith("AWS_")}
        session = boto3.Session(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1")
        yield SimpleNamespace(home=home, env=env, s3=session.client("s3", endpoint_url=env["AWS_ENDPOINT_URL"]))


@pytest.fixture(scope="session")
def outside(tmp_path_factory):
    """What the platform tells the world: webhooks, metrics and pages."""
    heard = SimpleNamespace(webhooks=[], metrics=[], pages=tmp_path_factory.mktemp("pages") / "pages", broken=False)
    heard.secret = "whsec_" + base64.b64encode(b"a secret of the tests' own").decode()
    heard.pages.touch()

    def receive(exchange):
        heard.webhooks.append((dict(exchange.headers), exchange.body))
        exchange.reply(500 if heard.broken else 200)

    def listen():
        with suppress(OSError):
            while True:
                heard.metrics.append(statsd.recv(4096).decode())

    with serving(receive) as heard.url, socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        heard.statsd_port = statsd.getsockname()[1]
        threading.Thread(target=listen, daemon=True).start()
        yield heard


@pytest.fixture(scope="session")
def stack(request, servers, hub, tiny_llama, outside, tmp_path_factory):
    """A worker's sandbox. Its Airflow is set up from the Helm values, until a test asks for the `plain` one."""
    hub.publish(tiny_llama, CHAT_MODEL)  # For `doctor`, which reads this repo's config.
    environment = SETTINGS | {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": TOKEN,
        "SLIPWAY_SOURCES": '["s3://team-models/{user}/"]',
        "SLIPWAY_MODEL_ALIASES": '["old-name"]',
        "SLIPWAY_MAX_GPUS_PER_DEVELOPER": "7",
        "SLIPWAY_CAPACITY_BUDGET_S": "1",
        "SLIPWAY_CANARY_STEPS": "[30, 50]",
        "SLIPWAY_CANARY_STEP_REQUESTS": "20",
        "SLIPWAY_CANARY_STEP_S": "1",
        "SLIPWAY_WEBHOOK_URL": outside.url,
        "SLIPWAY_WEBHOOK_SECRET": outside.secret,
        "SLIPWAY_NOTIFIER": "tests.support.notifier.on_call",
        "PAGES_FILE": str(outside.pages),
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests/support/site",
        "AIRFLOW__METRICS__STATSD_ON": "true",
        "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
        "AIRFLOW__METRICS__STATSD_PORT": str(outside.statsd_port),
        "AIRFLOW__METRICS__METRICS_ALLOW_LIST": "slipway\\.",
    }
    production = "plain" not in request.config.stash[RUNNING].fixturenames
    with running_stack(tmp_path_factory.mktemp("sandbox"), environment, production) as running:
        request.config.stash[SANDBOX] = running
        yield running


@pytest.fixture(scope="session")
def plain(stack):
    """Switches the sandbox to what `slipway up` starts by default. Tests that ask for this run last."""
    if not stack.production:
        return
    stack.production = False
    code, printed = slipway_json("up", env=stack.environment | {"SLIPWAY_HOME": str(stack.home.path)})
    assert code == 0, printed
    stack.connect()
    assert printed == stack.exports


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.config.stash[RUNNING] = item


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """An idle sandbox takes a third of a core, so it is stopped after its last test."""
    if SANDBOX in item.config.stash and uses_sandbox(item) and not (nextitem and uses_sandbox(nextitem)):
        item.config.stash[SANDBOX].sandbox.down()


def uses_sandbox(item):
    return "stack" in item.fixturenames


@pytest.fixture(scope="session")
def resident(stack, hub, tiny_llama):
    """One submission that stays deployed through every other test's failures, teardowns and sweeps."""
    repo = hub.publish(tiny_llama, private=True)
    report = stack.deploy(repo, submission_id="resident_v1", developer_uid="dev_resident")
    return SimpleNamespace(
        repo=repo, id=report.submission_id, report=report, run=Started(dag_id="deploy_submission", run_id=report.run_id)
    )


@pytest.fixture(scope="session")
def users(stack):
    with stack.client_as("ada") as ada, stack.client_as("eve") as eve:
        yield SimpleNamespace(ada=ada, eve=eve)


@pytest.fixture
def tidy(stack):
    with stack.tidying():
        yield
