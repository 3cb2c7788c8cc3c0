import math

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.planning.builds.layout import Scheme
from slipway_quantizer.converting.arithmetic import Quantizer

pytestmark = pytest.mark.models

# The last two are torch's.
DEVICES = ["numpy", "cpu", *(["cuda"] if torch.cuda.is_available() else [])]
# Each with the most that it may be off by, as a share of a row's largest weight.
SCHEMES = {
    Scheme("pack-quantized", 8): 1 / 120,
    Scheme("pack-quantized", 8, 32): 1 / 120,
    Scheme("pack-quantized", 4, 32): 1 / 4,
    Scheme("int-quantized", 8): 1 / 120,
    Scheme("float-quantized", 8): 1 / 15,
}
NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


def quantize(scheme, weight, device):
    """The stored bytes, the scales' bits and the squares."""
    source = weight.contiguous().view(-1).view(torch.uint8)
    out = torch.empty(weight.numel() * scheme.bits // 8, dtype=torch.uint8)
    if device == "numpy":
        quantizer, source, out = Quantizer(scheme, weight.nbytes, np), source.numpy(), out.numpy()
    else:
        quantizer, source, out = Quantizer(scheme, weight.nbytes, torch, device), source.to(device), out.to(device)
    with np.errstate(all="ignore"):
        found = quantizer(source, NAMES[weight.dtype], weight.shape[1], out)
    return [torch.as_tensor(each).cpu() for each in (out, *found)]


def round_trip(scheme, weight, device="numpy"):
    """Unpacked by compressed-tensors' own code."""
    out, scales, squares = quantize(scheme, weight, device)
    if scheme.packed:
        values = unpack_from_int32(out.view(torch.int32).view(len(weight), -1), scheme.bits, weight.shape)
    else:
        values = out.view(torch.float8_e4m3fn if scheme.floating else torch.int8)
    restored = values.float().view(len(scales), -1) * scales.view(weight.dtype).float()[:, None]
    return restored.view_as(weight), squares.tolist()


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("dtype", NAMES, ids=str)
def test_torch_stores_the_same_bytes_as_numpy(device, scheme, dtype):
    rows = torch.randn(200, 2048, generator=torch.Generator().manual_seed(0))
    weight = (rows * torch.logspace(-8, 3, 200)[:, None]).to(dtype)
    (*ours, squares), (*theirs, their_squares) = (quantize(scheme, weight, each) for each in ("numpy", device))
    assert all(map(torch.equal, ours, theirs))
    torch.testing.assert_close(their_squares, squares, atol=0, rtol=1e-4)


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


def test_fitting_the_range_beats_the_whole_range_and_most_of_all_on_the_largest_weights():
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    scale = weight.abs().amax(1, keepdim=True) / 7.5
    plain = (weight / scale).round().clamp(-8, 7) * scale - weight
    fitted = round_trip(Scheme("pack-quantized", 4, 128), weight)[0] - weight
    assert fitted.norm() < plain.norm()
    assert (fitted * weight).norm() < 0.92 * (plain * weight).norm()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_block_of_many_tiles_gives_what_its_rows_give_alone(scheme):
    weight = torch.randn(150, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
    alone = [round_trip(scheme, row[None]) for row in weight]
    restored, squares = round_trip(scheme, weight)
    assert torch.equal(restored, torch.cat([row for row, _ in alone]))
    assert squares == pytest.approx([sum(each[part] for _, each in alone) for part in (0, 1)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_squares_are_finite_exactly_when_the_weights_are(device, scheme, dtype):
    largest = torch.finfo(dtype).max
    for value in (math.nan, -math.nan, math.inf, -math.inf, largest, -largest):
        weight = torch.ones(2, 64, dtype=dtype)
        weight[1, 5] = value
        assert math.isfinite(round_trip(scheme, weight, device)[1][1]) == math.isfinite(value), value
