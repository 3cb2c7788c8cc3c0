"""What the release's user docs show: its settings, commands and client."""

import json
import re

from typer.main import get_command

from slipway.cli.main import app
from slipway.reports.report import Report
from slipway.submission.intake.validate import validate
from slipway.submission.model import Policy
from tests.support.cases import ROOT

COMMANDS = """
import json
from typer.main import get_command
from slipway.cli.main import app

print(json.dumps({name: [o for p in each.params for o in p.opts] for name, each in get_command(app).commands.items()}))
"""


def test_every_documented_setting_is_still_there(release):
    then, now = (
        set(re.findall(r"SLIPWAY_\w+", (root / "docs/settings.md").read_text())) for root in (release.folder, ROOT)
    )
    assert len(then) > 80
    assert then <= now


def test_every_command_still_takes_its_options(release):
    commands = get_command(app).commands
    for name, options in json.loads(release.python(COMMANDS)).items():
        assert set(options) <= {option for parameter in commands[name].params for option in parameter.opts}, name


def test_the_released_client_reads_a_report_that_preflight_has_yet_to_fill_in(release):
    asked = validate({"model_repo": "a/b", "profile": "auto"}, Policy()).accepted().with_defaults(Policy())
    report = Report(submission_id="x", run_id="r", status="pending", submission=asked).model_dump_json()
    script = "import sys; from slipway.client import Report; print(Report.model_validate_json(sys.argv[1]).status)"
    assert release.python(script, report).strip() == "pending"
