"""Where an installation keeps things in a bucket. Every prefix ends in a slash, which keeps v1 from matching v10."""


def builds_uri(bucket: str, installation: str) -> str:
    return f"s3://{bucket}/{installation}/builds/"


def specs_uri(bucket: str, installation: str, shared_service: str | None = None) -> str:
    """A shared service's predictor finds its submissions by listing its own."""
    return f"s3://{bucket}/{installation}/specs/" + (f"{shared_service}/" if shared_service else "")


def spec_uri(
    bucket: str, installation: str, submission_id: str, attempt: int, shared_service: str | None = None
) -> str:
    """Each attempt has its own prefix, so that a late teardown cannot delete the next attempt's spec."""
    return f"{specs_uri(bucket, installation, shared_service)}{submission_id}/{attempt}/"


def suite_uri(bucket: str, installation: str, version_key: str) -> str:
    return f"s3://{bucket}/{installation}/suites/{version_key}/"


def pushes_uri(bucket: str, installation: str) -> str:
    return f"s3://{bucket}/{installation}/pushes/"


def text_uri(bucket: str, installation: str, endpoint: str, request_id: str) -> str:
    """Of one object."""
    return f"s3://{bucket}/{installation}/texts/{endpoint}/{request_id}.json"


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket, and the key or prefix."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key
