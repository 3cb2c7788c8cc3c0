import numpy as np
import pytest
import torch

from slipway_quantizer.converting.floats import from_bits, to_bits, widen

pytestmark = [
    pytest.mark.models,
    pytest.mark.parametrize(("name", "dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16)]),
]


def every_finite(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return values[values.isfinite()]


def test_every_finite_value_widens_as_torch_does(name, dtype):
    values = every_finite(dtype)
    bits, out = values.view(torch.int16).numpy(), np.empty(len(values), np.float32)
    widen(np, bits, name, out)
    assert out.tobytes() == from_bits(np, bits, name).tobytes() == values.float().numpy().tobytes()


def test_values_and_the_ties_between_them_round_as_torch_does(name, dtype):
    exact = every_finite(dtype).float().sort().values
    ties = exact[1:] / 2 + exact[:-1] / 2
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])])
    assert to_bits(np, values.numpy(), name).tolist() == values.to(dtype).view(torch.int16).tolist()
