"""Reads the logs of a run's tasks from Airflow's REST API."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Get = Callable[[str, dict[str, Any]], Any]
"""Takes a path under the run's own and a query, and returns the JSON."""


def task_logs(get: Get, task: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """The log of each task's last try, in the order in which they started."""
    tasks = get("/taskInstances", {})["task_instances"]
    ran = [each for each in tasks if each["hostname"] and each["start_date"] and task in (None, each["task_id"])]
    for each in sorted(ran, key=lambda each: each["start_date"]):
        path = f"/taskInstances/{each['task_id']}/logs/{each['try_number']}"
        entries = get(path, {"map_index": each["map_index"], "full_content": True})
        name = each["task_id"] + (f"[{each['rendered_map_index']}]" if each["map_index"] >= 0 else "")
        yield name, [line for entry in entries["content"] for line in _lines(entry)]


def _lines(entry: Mapping[str, Any]) -> Iterator[str]:
    if entry.get("timestamp") and not entry["event"].startswith("::"):
        yield f"{entry['timestamp'][11:19]} {entry['event']}"
        yield from (f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail", [])[:1])
