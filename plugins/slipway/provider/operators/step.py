"""A task that is one function."""

import inspect
from collections.abc import Callable
from typing import Any

from airflow.sdk import BaseOperator, Context

from slipway.provider.links import ReportLink
from slipway.provider.run import Run, stage


class StepOperator(BaseOperator):
    """Runs `step` under the stage guard. The function's name is the task's id, and its docstring the task's page."""

    operator_extra_links = (ReportLink(),)
    custom_operator_name = "Slipway"

    def __init__(self, *, step: Callable[[Run], Any], timed: bool = True, recorded: bool = True, **kwargs: Any) -> None:
        kwargs.setdefault("task_id", step.__name__)
        kwargs.setdefault("doc_md", inspect.getdoc(step))
        super().__init__(**kwargs)
        self.step = step
        self.timed = timed
        self.recorded = recorded

    def execute(self, context: Context) -> Any:
        with stage(context, timed=self.timed, recorded=self.recorded) as run:
            return self.step(run)
