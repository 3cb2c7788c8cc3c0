"""What Airflow's provider manager is told."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-slipway",
        "name": "Slipway",
        "description": "Takes a chat model from a Hugging Face repo to a checked KServe InferenceService.",
        "extra-links": ["slipway.provider.links.ReportLink"],
    }
