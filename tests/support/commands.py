"""Runs the project's programs as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path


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
