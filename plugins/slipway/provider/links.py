"""The link from a task's page to its submission's report."""

from typing import Any
from urllib.parse import quote

from airflow.sdk import BaseOperator, BaseOperatorLink, conf


def run_page_url(run_id: str) -> str:
    return f"{(conf.get('api', 'base_url', fallback='') or '').rstrip('/')}/slipway/runs/{quote(run_id, safe='')}"


class ReportLink(BaseOperatorLink):
    name = "Slipway report"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return run_page_url(ti_key.run_id)
