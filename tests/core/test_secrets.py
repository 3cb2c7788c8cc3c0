import pytest

from slipway.core.secrets import redact

SECRET = "Zq9x" * 10


@pytest.mark.parametrize(
    "line",
    [
        "Bad token hf_{}",
        "GET https://cdn.example/f?Expires=1&Signature={}&Key-Pair-Id=K",
        "GET https://b.s3.example/k?X-Amz-Credential={}%2Fus&X-Amz-Security-Token={}",
        "postgresql://slipway:{}@db/slipway",
        "redis://:{}@cache",
        "Authorization: Bearer {}",
        "{{'AWS_SECRET_ACCESS_KEY': '{}'}}",
        "AWS_SESSION_TOKEN={}",
        "whsec_{}",
        "eyJhbGciOiJI.{}.{}",
    ],
)
def test_a_secret_in_a_log_line_is_hidden(line):
    assert "Zq9x" not in redact(line.format(SECRET, SECRET))


@pytest.mark.parametrize(
    "line",
    ["Deleting s3://b/slipway/builds/0a1b/tokenizer.json", "max_input_tokens=512", "ready at http://127.0.0.1:8080/v1"],
)
def test_an_ordinary_line_is_left_as_it_is(line):
    assert redact(line) == line
