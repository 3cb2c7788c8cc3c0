import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slipway_quantizer.converting.blocks import all_finite

pytestmark = pytest.mark.models


@pytest.mark.parametrize(("name", "dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16), ("F32", torch.float32)])
@given(values=st.lists(st.floats(width=32), min_size=1, max_size=6))
def test_floats_are_finite_when_torch_says_so(name, dtype, values):
    tensor = torch.tensor(values).to(dtype)
    assert all_finite(tensor.view(torch.uint8).numpy().data, name) == tensor.isfinite().all()
