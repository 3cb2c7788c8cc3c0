import logging
from types import SimpleNamespace

import pytest

from slipway.cluster.labels import ROLE
from slipway.cluster.state.activity import activities
from slipway.pod_main import DOWNLOADED
from slipway.settings import Settings
from slipway_quantizer.progress import Progress

UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "message": "0/3 nodes are available."}
READY = {"type": "Ready", "status": "True"}


def said(role, phase, log="", node="gpu-1", conditions=()):
    container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    pod = {
        "metadata": {"name": "pod", "labels": {ROLE: role}, "creationTimestamp": "2026-01-01T00:00:00Z"},
        "spec": {"containers": [container]} | ({"nodeName": node} if node else {}),
        "status": {"phase": phase, "conditions": list(conditions)},
    }
    return activities(SimpleNamespace(find=lambda *_: [pod], log=lambda *_, **__: log), "model_v1", Settings())


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        (("quantizer", "Pending", "", None, [UNSCHEDULABLE]), "queued for a GPU. 0/3 nodes are available."),
        (("quantizer", "Pending"), "pulling its image"),
        (("quantizer", "Running"), "is starting"),
        (("predictor", "Running"), "downloading the model"),
        (("predictor", "Running", DOWNLOADED % 4), "loading the model"),
    ],
)
def test_a_pod_says_what_it_is_doing(pod, expected):
    [activity] = said(*pod)
    assert f" {expected}" in activity


def test_a_pod_that_is_ready_or_has_ended_says_nothing():
    assert said("predictor", "Running", conditions=[READY]) == said("quantizer", "Succeeded") == []


def test_the_bytes_done_are_the_last_that_the_quantizer_logged(caplog):
    caplog.set_level(logging.INFO)
    for total in (900, 2_200_000_000):
        with Progress(total):
            pass
    [activity] = said("quantizer", "Running", caplog.text)
    assert activity.startswith("Quantizing: 2.2 GB of 2.2 GB at ")
