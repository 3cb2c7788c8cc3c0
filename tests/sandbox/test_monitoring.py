"""The chart's monitoring, judged by a real Prometheus."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from slipway.cluster.objects.manifests import scaling_fields
from slipway.serving.service import Replicas
from slipway.settings import Settings
from slipway_sandbox.home import free_port
from slipway_sandbox.installer import install
from tests.support.cases import ROOT
from tests.support.commands import checked
from tests.support.serving import eventually, serving
from tests.support.sites import EVERYTHING, rendered


def requests(status):
    return f'slipway_requests_total{{submission="s", status="{status}"}}'


def calls(status):
    return f'slipway_gateway_requests_total{{status="{status}"}}'


def latencies(under_2_5):
    buckets = {"2.5": under_2_5, "5.0": under_2_5, "10.0": 100, "+Inf": 100}
    return {f'slipway_request_seconds_bucket{{submission="s", le="{le}"}}': f"0+{n}x70" for le, n in buckets.items()}


# An hour of each minute's values, with which the alert fires, and with which it does not.
CASES = {
    "SlipwayRequestsFail": [{requests(200): "0+100x70", requests(500): f"0+{n}x70"} for n in (10, 2)],
    "SlipwayOverloaded": [{requests(200): "0+100x70", requests(429): f"0+{n}x70"} for n in (3, 0)],
    "SlipwaySlow": [latencies(50), latencies(90)],
    "SlipwayEndpointDown": [{"airflow_slipway_endpoints_not_serving": values} for values in ("1x70", "0x56 1x9")],
    "SlipwayServiceNotReady": [{"airflow_slipway_services_not_ready": values} for values in ("2x70", "1x50 0x20")],
    "SlipwaySweeperStopped": [{"airflow_slipway_sweep_last_success": values} for values in ("60x70", "0+60x70")],
    "SlipwayWebhooksWaiting": [{"airflow_slipway_webhooks_waiting": values} for values in ("3x70", "0x40 3x30")],
    "SlipwayGatewayDown": [
        {f'slipway_gateway_requests_open{{pod="{n}"}}': "0x70" for n in pods} for pods in ("a", "ab")
    ],
    "SlipwayGatewayFails": [{calls(200): "0+100x70", calls(503): f"0+{n}x70"} for n in (10, 1)],
    "SlipwayGatewayStale": [{"slipway_gateway_last_read_time": values} for values in ("60x70", "0+60x70")],
}


@pytest.fixture(scope="module")
def programs(servers):
    return install(["prometheus"], "Prometheus")


@pytest.fixture(scope="module")
def chart(servers, tmp_path_factory):
    return rendered(EVERYTHING, tmp_path_factory.mktemp("site"))


@pytest.fixture
def rules(chart, tmp_path):
    (path := tmp_path / "rules.yaml").write_text(yaml.safe_dump(chart["PrometheusRule", "slipway"]["spec"]))
    return path


@pytest.fixture
def alerts(chart):
    groups = chart["PrometheusRule", "slipway"]["spec"]["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}


def test_promtool_sees_each_alert_fire_and_stay_quiet_and_each_links_to_the_runbook(rules, alerts, tmp_path):
    def expected(rule):
        about = {"submission": "s"} if "by (submission" in rule["expr"] else {}
        annotations = {key: text.replace("{{ $labels.submission }}", "s") for key, text in rule["annotations"].items()}
        return {"exp_labels": rule["labels"] | about, "exp_annotations": annotations}

    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "alert_rule_test": [{"eval_time": "60m", "alertname": alert, "exp_alerts": [expected(rule)] * fires}],
        }
        for alert, rule in alerts.items()
        for series, fires in zip(CASES[alert], (True, False), strict=True)
    ]
    (path := tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    assert shutil.which("promtool"), "This test needs promtool on the PATH. Install it with your package manager."
    assert "SUCCESS" in checked("promtool", "test", "rules", path)
    headings = re.findall(r"^### (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    links = [rule["annotations"]["runbook_url"].rpartition("/docs/")[2] for rule in alerts.values()]
    assert links == [f"runbook.md#{heading.lower()}" for heading in headings]


def scrape_config(stack, monitor):
    """What the Prometheus Operator makes of the PodMonitor. Only the port is left to the sandbox's own pods."""
    [endpoint], [(key, value)] = monitor["podMetricsEndpoints"], monitor["selector"]["matchLabels"].items()
    meta = "__meta_kubernetes_"
    rules = [
        {"source_labels": [f"{meta}pod_label_{key.replace('/', '_')}"], "regex": value, "action": "keep"},
        {
            "source_labels": [f"{meta}pod_container_port_number"],
            "regex": endpoint["portNumber"],
            "action": "keep",
        },
        # In the sandbox each pod listens on a port of its own.
        {
            "source_labels": [f"{meta}pod_annotation_slipway_port"],
            "replacement": "127.0.0.1:$1",
            "target_label": "__address__",
        },
        {"source_labels": [f"{meta}namespace"], "target_label": "namespace"},
        *({re.sub("L", "_l", name): each for name, each in rule.items()} for rule in endpoint.get("relabelings", ())),
    ]
    discovery = {"role": "pod", "kubeconfig_file": str(stack.home.kubeconfig), "namespaces": {"names": ["slipway"]}}
    return {
        "job_name": value,
        "metrics_path": endpoint["path"],
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": rules,
    }


def exporter(heard):
    """Stands in for the chart's StatsD exporter, which conda-forge lacks: each gauge's last value, _ for dots."""

    def answer(exchange):
        gauges = dict(re.findall(r"^([\w.]+):([\d.]+)\|g$", "\n".join(heard), re.MULTILINE))
        body = "".join(f"{name.replace('.', '_')} {value}\n" for name, value in gauges.items()).encode()
        exchange.begin(200, len(body), {"Content-Type": "text/plain; version=0.0.4"})
        exchange.wfile.write(body)

    return serving(answer)


@contextmanager
def prometheus(programs, config, folder):
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [programs / "prometheus", "--config.file=prometheus.yaml", f"--web.listen-address={address}"]

    def query(expression):
        with suppress(httpx.HTTPError):
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}).raise_for_status()
            return [each for each in answer.json()["data"]["result"] if each["value"][1] != "NaN"]

    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield query
        finally:
            process.terminate()


def test_prometheus_scrapes_the_sandbox_and_every_query_of_the_dashboard_and_the_autoscaler_has_data(
    programs, stack, resident, outside, chart, rules, alerts, tmp_path
):
    panels = json.loads(chart["ConfigMap", "slipway-dashboard"]["data"]["dashboard.json"])["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries = [each.replace("$submission", ".+").replace("$__rate_interval", "1m") for each in queries]
    scaling = scaling_fields(resident.id, Replicas(), None, Settings(prometheus_url="http://unused"))
    queries.append(scaling["autoScaling"]["metrics"][0]["external"]["metric"]["query"])
    monitors = [each for (kind, _), each in chart.items() if kind == "PodMonitor"]
    stack.sweep()
    with exporter(outside.metrics) as url:
        statsd = {"job_name": "statsd", "static_configs": [{"targets": [url.removeprefix("http://")]}]}
        config = {
            "global": {"scrape_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [*(scrape_config(stack, each["spec"]) for each in monitors), statsd],
        }
        with prometheus(programs, config, tmp_path) as query:
            for expression in queries:
                eventually(lambda each=expression: query(each) or not stack.answers(resident.id), 60, 0.5)
            assert [each["metric"]["submission"] for each in query("slipway_requests_open")] == [resident.id]
            for name in set(re.findall(r"\w*slipway_\w+", " ".join(rule["expr"] for rule in alerts.values()))):
                eventually(lambda each=name: query(each), 30)
    assert len(queries) == 16
