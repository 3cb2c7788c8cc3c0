import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.hub.layout import Scheme
from slipway_quantizer.arithmetic import Quantizer

pytestmark = pytest.mark.models

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
# Each with the most that it may be off by, as a share of a row's largest weight.
SCHEMES = {
    Scheme("pack-quantized", 8): 1 / 120,
    Scheme("pack-quantized", 8, 32): 1 / 120,
    Scheme("pack-quantized", 4, 32): 1 / 4,
    Scheme("int-quantized", 8): 1 / 120,
    Scheme("float-quantized", 8): 1 / 15,
}


def round_trip(scheme, weight, device="cpu"):
    """Unpacked by compressed-tensors' own code."""
    out = torch.empty(weight.numel() * scheme.bits // 8, dtype=torch.uint8, device=device)
    scales, squares = Quantizer(scheme, weight.numel(), torch.device(device))(weight.to(device), out)
    if scheme.packed:
        values = unpack_from_int32(out.cpu().view(torch.int32).view(len(weight), -1), scheme.bits, weight.shape)
    else:
        values = out.cpu().view(torch.float8_e4m3fn if scheme.floating else torch.int8)
    return (values.float().view(len(scales), -1) * scales.cpu().float()).view_as(weight), squares.tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000),
    magnitude=st.sampled_from([1e-7, 1e-3, 1, 1e4]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_weights_come_back_close_and_the_error_is_reported_truly(device, scheme, seed, magnitude, dtype):
    weight = (torch.randn(5, 64, generator=torch.Generator().manual_seed(seed)) * magnitude).to(dtype)
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    restored, (squared_error, squared_weight) = round_trip(scheme, weight, device)
    error = restored - weight.float()
    underflow = 2**-24 * 448 if dtype is torch.float16 else 0
    assert (error.abs().amax(1) <= SCHEMES[scheme] * weight.float().abs().amax(1) + underflow).all()
    assert not restored[0].any()
    assert squared_error == pytest.approx(error.double().square().sum().item(), abs=0, rel=1e-2)
    assert squared_weight == pytest.approx(weight.double().square().sum().item(), abs=0, rel=1e-4)


def test_fp8_rounds_every_bf16_value_as_torch_does():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    values = values[values.abs() <= 448][None]
    restored, _ = round_trip(Scheme("float-quantized", 8), values)
    assert torch.equal(restored, values.to(torch.float8_e4m3fn).float())


def test_searching_the_clipping_range_beats_the_whole_range():
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    scale = weight.abs().amax(1, keepdim=True) / 7.5
    plain = (weight / scale).round().clamp(-8, 7) * scale
    restored, _ = round_trip(Scheme("pack-quantized", 4, 128), weight)
    assert (restored - weight).norm() < 0.95 * (plain - weight).norm()
