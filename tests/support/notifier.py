"""The notifier that the tests' Airflow is given."""

import os
from pathlib import Path

from airflow.sdk import BaseNotifier


class ToFile(BaseNotifier):
    template_fields = ("line",)

    def __init__(self, line):
        super().__init__()
        self.line = line

    def notify(self, context):
        with Path(os.environ["PAGES_FILE"]).open("a") as file:
            print(self.line, file=file)


on_call = ToFile("{{ run_id }} {{ slipway_failure }}")
