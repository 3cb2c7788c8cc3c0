"""The released code's prompts against today's, and today's reports in the released client."""

import json
from itertools import islice, product

from slipway.core.report import Report
from slipway.core.submission import Policy
from slipway.intake.validate import validate
from slipway.prompts.fit import fit_prompt
from slipway.prompts.presets import PRESETS, preset
from slipway.stress.conversations import conversations
from tests.support.tokenizers import byte_level

RELEASED_PROMPTS = """
import json, sys
from slipway.core.formatter import preset
from slipway.core.prompt import build_prompt
from slipway.core.protocol import Conversation
from tests.support.tokenizers import byte_level

starts = lambda text: [start for start, _ in byte_level().encode(text, add_special_tokens=False).offsets]
print(json.dumps([
    build_prompt(
        talk if isinstance(talk, str) else Conversation(**talk),
        preset(name).model_copy(update={"truncate_by_message": by_message}),
        starts,
        window,
    )
    for talk, name, by_message, window in json.load(open(sys.argv[1]))
]))
"""


def starts(text):
    return [start for start, _ in byte_level().encode(str(text), add_special_tokens=False).offsets]


def test_a_prompt_is_as_it_was_released_wherever_no_template_was_cut(release, tmp_path):
    talks = list(islice(conversations(200, seed=0), 8))
    cases = [
        *product(talks, PRESETS, [False], [8192]),
        # In the other two, dropping the scene left the memory's turn open.
        *product(talks, PRESETS.keys() - {"mistral", "gemma"}, [True], [300, 500, 800]),
        *product([talk.memory * 20 for talk in talks], ["chatml"], [False, True], [100]),
    ]
    (path := tmp_path / "cases.json").write_text(json.dumps(cases, default=lambda talk: talk.model_dump()))
    assert json.loads(release.python(RELEASED_PROMPTS, path)) == [
        fit_prompt(talk, preset(name).model_copy(update={"truncate_by_message": by_message}), starts, window).text
        for talk, name, by_message, window in cases
    ]


def test_the_released_client_reads_a_report_of_a_native_formatter_and_an_auto_profile(release):
    asked = validate({"model_repo": "a/b", "formatter": "native", "profile": "auto"}, Policy()).accepted()
    report = Report(submission_id="x", run_id="r", status="pending", submission=asked).model_dump_json()
    script = "import sys; from slipway.client import Report; print(Report.model_validate_json(sys.argv[1]).status)"
    assert release.python(script, report).strip() == "pending"
