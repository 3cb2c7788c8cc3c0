"""The task that empties one prefix in S3."""

from typing import Any

from airflow.sdk import BaseOperator, Context

from slipway.provider.links import ReportLink
from slipway.provider.run import stage


class DeleteObjectsOperator(BaseOperator):
    """Empties one prefix that the ledger has given up, unfinished uploads included."""

    operator_extra_links = (ReportLink(),)

    def __init__(self, *, uri: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.uri = uri

    def execute(self, context: Context) -> None:
        with stage(context) as run:
            run.store(self.uri).empty()
