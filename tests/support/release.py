"""The released commit, taken from git history."""

import io
import os
import subprocess
import sys
import tarfile

from tests.support.cases import ROOT
from tests.support.commands import checked

RELEASED = "c3802cb"
SOURCE_FOLDERS = (
    "plugins",
    "include/gateway",
    "include/modeling",
    "include/quantizer",
    "include/predictor",
    "include/sandbox",
)


class Release:
    def __init__(self, folder, commit=RELEASED):
        self.folder = folder
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter="data")

    def python(self, script, *arguments, env=None):
        """Runs a script on the released code, and returns what it prints."""
        path = os.pathsep.join(str(self.folder / name) for name in SOURCE_FOLDERS)
        script = f"import slipway; assert slipway.__file__.startswith({str(self.folder)!r})\n{script}"
        variables = os.environ | (env or {}) | {"PYTHONPATH": path}
        return checked(sys.executable, "-c", script, *map(str, arguments), cwd=self.folder, env=variables)
