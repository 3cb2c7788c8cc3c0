"""Finds in vLLM's output why it ended."""

import re
from collections import deque

from slipway.core.errors import Code, SlipwayError
from slipway_predictor.blame import platform_fault

_ERROR = re.compile(r"\b\w*Error: .{1,400}")
_LEVEL = re.compile(r"\b(DEBUG|INFO|WARNING)\b")
_PROCESS = re.compile(r"\bpid=(\d+)\)")
_WINDING_DOWN = re.compile(r"shut\w* ?down|terminat|exit|abort|kill|finished server|signal|SIG[A-Z]", re.IGNORECASE)


class VllmLog:
    """The cause is the first error that a process did not get over. Later ones follow from it, as NCCL's often do."""

    def __init__(self) -> None:
        self._last_lines: deque[str] = deque(maxlen=8)
        self._errors: dict[str, str] = {}
        """Each process's first since it last made progress, oldest first. Some lines name no process."""

    def add(self, line: str) -> None:
        self._last_lines.append(line[:300])
        process = found[1] if (found := _PROCESS.search(line)) else ""
        if not (level := _LEVEL.search(line)):
            if _ERROR.search(line) or ("error: " in line and platform_fault(line)):
                self._errors.setdefault(process, line)
        elif level[0] == "INFO" and not _WINDING_DOWN.search(line):
            self._errors = {owner: error for owner, error in self._errors.items() if owner not in (process, "")}

    def forget_errors(self) -> None:
        """vLLM has shown that it is well."""
        self._errors = {}

    def explain_exit(self, code: int) -> SlipwayError:
        cause = next(iter(self._errors.values()), "")
        # Its last lines often only say that a worker failed, and a long message loses its end.
        said, lines = found[0] if (found := _ERROR.search(cause)) else "", "\n".join(self._last_lines)
        message = f"vLLM exited with code {code}. {said}\nIts last lines:\n{lines}"
        remedy = "Check that vLLM can serve this model and profile."
        return platform_fault(cause) or SlipwayError(Code.MODEL_CRASHED, message, remedy)
