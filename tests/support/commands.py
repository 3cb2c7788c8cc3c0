"""Runs the project's programs as a user would."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.cases import ROOT


def program(name):
    return str(Path(sys.executable).with_name(name))


def run(name, *arguments, env=None, stdin=None):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), input=stdin)


def slipway_json(*arguments, **options):
    """The exit code, and the one JSON value on stdout."""
    done = run("slipway", *arguments, "--json", **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)


def checked(*command, **options):
    """Any program's output. It must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_project(folder):
    for name in ("dags", "deploy", "include", "plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return folder


def other_python(folder, *paths):
    """Of an environment with all of this one's packages but Slipway, which it has only if `paths` hold one."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/python*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        has_its_entry_points = paths and package.suffix == ".dist-info"
        if "slipway" not in package.name or has_its_entry_points:
            (site / package.name).symlink_to(package)
    (site / "paths.pth").write_text("\n".join(map(str, paths)))
    return folder / "bin/python"
