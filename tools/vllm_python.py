"""Finds the Python behind a `vllm` program, which may be a wrapper that sets variables."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_REPORT = "import json, os, sys; print(json.dumps([sys.executable, dict(os.environ)]), flush=True); os._exit(0)"


class VllmPython(NamedTuple):
    executable: str
    environment: dict[str, str]


def python_of(program: str | Path) -> VllmPython:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_REPORT)
        executable, environment = json.loads(
            subprocess.check_output([program], env=os.environ | {"PYTHONPATH": folder})
        )
    del environment["PYTHONPATH"]
    return VllmPython(executable, environment)
