import pytest

from slipway.core.errors import RefusalError


def refused_with(status, match=None):
    return pytest.raises(RefusalError, match=match, check=lambda refusal: refusal.status == status)
