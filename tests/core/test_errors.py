from hypothesis import given
from hypothesis import strategies as st

from slipway.core.errors import Code, Failure, Owner, SlipwayError
from slipway.core.text import printable


def test_a_submitters_fault_is_never_retried():
    theirs = [code for code in Code if code.owner is Owner.SUBMITTER]
    assert len(theirs) == 17
    assert not any(SlipwayError(code, "", "").retryable for code in theirs)


def test_what_nobody_foresaw_is_the_platforms_fault():
    failure = SlipwayError.of(KeyError("x")).at("deploy")
    assert (failure.code, failure.owner) == (Code.INTERNAL_ERROR, Owner.PLATFORM)


@given(st.text(), st.integers(1, 200))
def test_last_words_survive_kubernetes_cutting_the_log(text, repeats):
    failure = SlipwayError(Code.BAD_WEIGHTS, text * repeats, "Mend it.").at("quantize")
    kept = f"{'noise' * 999}\n{failure.as_log_line()}\n".encode()[-2048:].decode(errors="ignore")
    found = Failure.from_log(kept)
    assert found.code is Code.BAD_WEIGHTS
    assert failure.message.startswith(found.message.removesuffix("…"))


def test_terminal_escapes_are_spelt_out():
    assert printable("a\x1b[2J\x9b\r\u202eb\n") == "a\\x1b[2J\\x9b\\r\\u202eb\n"
