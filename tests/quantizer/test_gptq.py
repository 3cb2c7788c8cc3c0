"""GPTQ on single matrices and on batches, and its Triton kernel."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_quantizer.layerwise import gptq as plain
from slipway_quantizer.layerwise.gptq import Inputs, gptq, hessian, round_in_turn
from tests.support.launches import Launches

triton = pytest.importorskip("triton", reason="Triton is made only for Linux")
pytestmark = pytest.mark.models


def problem(count, outputs, width, tokens=2048):
    x = torch.randn(count, tokens, width) @ torch.randn(count, width, width)
    x[..., 3] = 0  # An input that is never used.
    return torch.randn(count, outputs, width), x


def equally(x, tokens):
    return Inputs(x, x.new_ones(x.shape[:2]), torch.as_tensor(tokens, device=x.device).view(-1, 1))


def output_errors(weight, x, rounded):
    return (x @ (weight - rounded).mT).norm(dim=(1, 2))


def floats(found):
    return found.codes * found.scales.float().repeat_interleave(32, 2)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from([32, 96, 576]), st.sampled_from([torch.bfloat16, torch.float16]))
def test_gptq_lowers_the_error_of_the_output_more_than_rounding_to_its_own_scales(seed, width, dtype):
    torch.manual_seed(seed)
    weight, x = problem(1, 24, width, 4096)
    counts = torch.randint(3, (4096,))
    repeated = x.repeat_interleave(counts, 1)
    torch.testing.assert_close(hessian(x, counts[None].float()), repeated.mT @ repeated, atol=2, rtol=1e-3)
    found = gptq(weight, equally(x, 4096), 32, dtype)
    steps = found.scales.float().repeat_interleave(32, 2)
    assert -8 <= found.codes.min() <= found.codes.max() <= 7
    rounded = (weight / steps).round().clamp(-8, 7) * steps
    assert output_errors(weight, x, floats(found)) < output_errors(weight, x, rounded)


def test_a_batch_is_rounded_as_its_matrices_are_alone_and_one_that_overflows_harms_no_other():
    torch.manual_seed(0)
    (weight, x), tokens = problem(3, 40, 576), torch.tensor([[2048.0], [2048.0], [50.0]])
    x[1, 0, 0] = torch.inf
    together = gptq(weight, equally(x, tokens), 32, torch.bfloat16)
    assert together.is_sound.tolist() == [True, False, True]
    for at in (0, 2):
        alone = gptq(weight[at, None], equally(x[at, None], tokens[at]), 32, torch.bfloat16)
        assert (together.codes[at] == alone.codes).float().mean() > 0.97  # Sums in another order tip a few.
        expected = output_errors(weight[at, None], x[at, None], floats(alone))
        assert output_errors(weight, x, floats(together))[at] == pytest.approx(float(expected), rel=0.02)


def interpreted(block, columns, *rest):
    from slipway_quantizer.layerwise.gptq_kernel import round_block

    return round_in_turn(columns, *rest, round_block, block), columns


@pytest.fixture(scope="module")
def interpreter():
    """A process of its own, since Triton chooses to interpret when it is imported."""
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, get_context("spawn")) as process:
        patch.setenv("TRITON_INTERPRET", "1")
        process.submit(int).result()
        patch.undo()
        yield process


@pytest.mark.parametrize(("count", "outputs", "width", "block"), [(2, 40, 576, 64), (1, 7, 96, 32)])
def test_the_kernel_gives_the_integers_of_the_plain_loop(count, outputs, width, block, interpreter):
    torch.manual_seed(0)
    # Every sum of these is exact, in whichever order it is taken, and many quotients are ties.
    columns = torch.randint(-700, 700, (count, width, outputs)) / 64
    scales, groups = 2.0 ** torch.randint(-1, 2, (count, 3, outputs)), torch.randint(3, (count, width))
    feedback = (torch.randint(-1, 2, (count, width, width)) / 16).mT
    expected = round_in_turn(errors := columns.clone(), scales, groups, feedback, plain.round_block, 32)
    found = interpreter.submit(interpreted, block, columns, scales, groups, feedback).result()
    torch.testing.assert_close(found, (expected, errors), rtol=0, atol=0)
    assert expected.unique().tolist() == list(range(-8, 8))


@pytest.mark.parametrize(("capability", "block"), [(80, 64), (90, 64), (90, 32)])
def test_the_kernel_compiles_for_real_gpus(capability, block, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = pytest.importorskip("slipway_quantizer.layerwise.gptq_kernel")
    types = ["*fp32"] * 4 + ["i32"] * 6 + ["constexpr"] * 2
    signature = dict(zip(module.kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(module.kernel, signature, {"block": block, "tile": module.TILE})
    compiled = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", capability, 32))
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("count", "outputs", "width", "tokens"),
    [(1, 28672, 4096, 6144), (1, 4096, 14336, 6144), (16, 1536, 2048, 1024), (16, 2048, 768, 1024)],
    ids=["8B, gate and up", "8B, down", "experts, gate and up", "experts, down"],
)
def test_a_gpu_gets_at_most_a_tenth_of_a_launch_for_each_column(count, outputs, width, tokens, monkeypatch):
    """The meta device takes a GPU's path, and raises at anything that would wait for a value."""
    monkeypatch.setattr("slipway_quantizer.layerwise.gptq_kernel.round_block", lambda targets, *_: targets.zero_())
    weight, x = (torch.empty(count, rows, width, device="meta") for rows in (outputs, tokens))
    inputs = equally(x, tokens)
    with Launches() as launches:
        gptq(weight, inputs, 128, torch.bfloat16)
    assert width // 64 < launches.count <= 0.1 * count * width
