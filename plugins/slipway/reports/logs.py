"""The logs of a run's tasks and pods."""

from slipway.core.frozen import Frozen


class Log(Frozen):
    name: str
    """A task's, such as `quantize[model]` or `deploy (try 1)`, or `pod/` and the name of a pod that still exists."""
    lines: tuple[str, ...]


class Logs(Frozen):
    logs: tuple[Log, ...]
