"""Reads the logs of a run's tasks from Airflow's REST API."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Get = Callable[[str, dict[str, Any]], Any]
"""Takes a path under the run's own and a query, and returns the JSON."""


def task_logs(get: Get, task: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """The log of every try of each task, in the order in which they started. All but a task's last name their try."""
    tasks = [each for each in get("/taskInstances", {})["task_instances"] if task in (None, each["task_id"])]
    tries = [named for each in tasks for named in _tries(get, each)]
    for name, each in sorted(tries, key=lambda named: named[1]["start_date"]):
        path = f"/taskInstances/{each['task_id']}/logs/{each['try_number']}"
        entries = get(path, {"map_index": each["map_index"], "full_content": True})
        yield name, [line for entry in entries["content"] for line in _lines(entry)]


def _tries(get: Get, task: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    name = task["task_id"] + (f"[{task['rendered_map_index']}]" if task["map_index"] >= 0 else "")
    tries = [task]
    # A task that was cleared, and has not run again, still has the number of its last try.
    if task["try_number"] > (task["state"] in ("success", "failed", "running", "deferred")):
        tries = get(f"/taskInstances/{task['task_id']}/tries", {"map_index": task["map_index"]})["task_instances"]
    ran = {each["try_number"]: each for each in reversed(tries) if each["hostname"] and each["start_date"]}
    return [(name if number == max(ran) else f"{name} (try {number})", each) for number, each in ran.items()]


def _lines(entry: Mapping[str, Any]) -> Iterator[str]:
    if entry.get("timestamp") and not entry["event"].startswith("::"):
        yield f"{entry['timestamp'][11:19]} {entry['event']}"
        yield from (f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail", [])[:1])
