"""An evaluation as JUnit XML, for CI."""

import re
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from slipway.core.text import printable
from slipway.evaluation.suites.results import CaseResult, Evaluation


def as_junit(evaluation: Evaluation, cases: Iterable[CaseResult]) -> bytes:
    """It has failures only if the verdict is `worse`, so that it agrees with the exit code.

    A case that did not pass is then a failure, unless the incumbent did no better. Otherwise it is marked as skipped.
    """
    name, failure = f"{evaluation.suite}.{evaluation.submission_id}", evaluation.failure
    suite = Element("testsuite", name=name)
    verdict = SubElement(suite, "testcase", classname=name, name="verdict")
    if failure:
        SubElement(verdict, "failure", message=failure.message)
    SubElement(verdict, "system-out").text = f"{evaluation.summary}. {evaluation.reason} {evaluation.sensitivity}"
    for case in cases:
        test = SubElement(suite, "testcase", classname=name, name=f"case {case.case}")
        if case.score < 1:
            is_to_blame = failure and (case.against_score is None or case.change < 0)
            found = SubElement(test, "failure" if is_to_blame else "skipped", message=f"It scored {case.score:g}.")
            texts = case.model_dump(include={"question", "expected", "reply", "against_reply"}, exclude_none=True)
            found.text = re.sub(
                "[\ufffe\uffff]", "", printable("\n".join(f"{key}: {text}" for key, text in texts.items()))
            )
    for key, tag in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
        suite.set(key, str(len(suite.findall(tag))))
    (root := Element("testsuites")).append(suite)
    return bytes(tostring(root, "utf-8", xml_declaration=True))
