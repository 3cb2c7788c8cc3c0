"""What Airflow's provider manager is told."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-slipway",
        "name": "Slipway",
        "description": "Takes a chat model from a Hugging Face repo to a checked KServe InferenceService.",
        "extra-links": ["slipway.provider.links.ReportLink"],
        "connection-types": [
            {
                "connection-type": "slipway",
                "hook-class-name": "slipway.provider.connection.SlipwayHook",
                "hook-name": "Slipway",
                "ui-field-behaviour": {
                    "hidden-fields": ["schema", "port", "extra"],
                    "relabeling": {"host": "Address of Slipway's Airflow", "password": "Password, or a token"},
                    "placeholders": {"host": "https://example.com/airflow"},
                },
            }
        ],
    }
