"""A DAG of your own, for any Airflow: it trains a LoRA, and ships it through Slipway.

It needs this package, and a connection `slipway_default` of the type Slipway.
"""

import shlex
import sys
from pathlib import Path

from airflow.sdk import dag, task

from slipway.provider.operators.submit import SubmitModelOperator

HERE = Path(__file__).parent


@dag(
    schedule=None,
    params={"base": "HuggingFaceTB/SmolLM2-135M-Instruct", "folder": "/mnt/shared/pirate", "endpoint": "pirate"},
)
def train_and_ship():
    @task.bash(env={"BASE": "{{ params.base }}", "FOLDER": "{{ params.folder }}"}, append_env=True)
    def train() -> str:
        """The folder must be on a volume that the next task's worker has too."""
        trainer = shlex.join([sys.executable, str(HERE / "train_lora.py"), str(HERE / "pirate.csv")])
        return f'{trainer} "$FOLDER" "$BASE"'

    ship = SubmitModelOperator(
        task_id="ship",
        submission={
            "model_repo": "{{ params.folder }}",
            "endpoint": "{{ params.endpoint }}",
            "labels": {"training_run": "{{ run_id }}"},
        },
        retries=2,
    )

    @task
    def tell(report: dict) -> str:
        return f"{report['submission_id']} serves {', '.join(report['endpoints'])}"

    train() >> ship
    tell(ship.output)


train_and_ship()
