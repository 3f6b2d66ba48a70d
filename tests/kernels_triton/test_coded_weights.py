import pytest
import torch

from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.routing import RoutingRule
from shoal.worker.kernels.triton import TritonKernels, fp8
from tests.kernels_triton.cases import CODED, assert_close, noise
from tests.kernels_triton.test_experts import assert_matches_reference
from tests.worker.kernels.mixtures import GATES


def coded_matrix(kernels, name, outputs, inputs):
    weight = noise(kernels, outputs, inputs) / inputs**0.5
    matrix = Grouped(kernels.dtype, *CODED[name]).encode(weight * torch.rand_like(weight[:1]))
    if matrix.format.has_zeros:
        matrix.parts[3].add_(torch.randint_like(matrix.parts[3], 5)).sub_(2)
    return matrix


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(Matrix, "decode", lambda *_: pytest.fail("it made a decoded copy"))


@pytest.mark.parametrize("name", CODED)
def test_a_product_decodes_as_it_goes(device, dtype, name, monkeypatch):
    kernels, inputs, outputs = TritonKernels(device, dtype), 299, 37
    linear = kernels.pack(coded_matrix(kernels, name, outputs, inputs), noise(kernels, outputs))
    x = noise(kernels, 3 if device.type == "cpu" else 300, inputs)
    expected = ReferenceKernels(device, dtype).linear(x, linear)
    forbid_decoding(monkeypatch)
    for tokens in {3, min(len(x), 70), len(x)}:
        assert_close(kernels.linear(x[:tokens], linear), expected[:tokens])


@pytest.mark.parametrize("code", ["int4", "int8", "e2m1", "e4m3"])
def test_every_code_has_its_value(device, dtype, code):
    kernels, coded = TritonKernels(device, dtype, deterministic=True), Grouped(dtype, code)
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    if code == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    matrix = Matrix(coded, (codes, torch.ones(16)), 128 // coded.bits)
    identity = torch.eye(matrix.inputs, dtype=dtype, device=device)
    assert torch.equal(kernels.linear(identity, kernels.pack(matrix)).cpu(), matrix.decode(dtype).T)
    assert kernels.repeatable


@pytest.mark.parametrize(("name", "gate"), [("mxfp4", GATES[2]), ("int4 with zeros", GATES[0])])
def test_experts(device, dtype, name, gate):
    kernels, sizes = TritonKernels(device, dtype), {"hidden": 140, "inner": 40, "bias": True}
    coded = Grouped(dtype, *CODED[name])
    assert type(coded) in kernels.formats
    assert_matches_reference(kernels, 2, coded, RoutingRule(3, 2), gate, **sizes)


@pytest.mark.parametrize("name", ["int4 with zeros", "fp8"])
def test_a_deterministic_output_ignores_other_tokens_and_outputs(device, dtype, name):
    kernels = TritonKernels(device, dtype, deterministic=True)
    tokens, inputs, outputs = (66, 144, 32) if device.type == "cpu" else (600, 4096, 1024)
    matrix, x = coded_matrix(kernels, name, outputs, inputs), noise(kernels, tokens, inputs)
    together = kernels.linear(x, kernels.pack(matrix))
    alone = kernels.linear(x[-1:].clone(), kernels.pack(matrix.rows(slice(5, None))))
    assert torch.equal(alone, together[-1:, 5:])


@pytest.mark.parametrize("spans", [1, 3])
def test_activations_round_as_torch_rounds_them(device, dtype, spans, monkeypatch):
    """Their largest is 448, so that every scale is exactly 1."""
    monkeypatch.setattr(fp8, "LONGEST_CHUNK", 256)
    kernels = TritonKernels(device, dtype)
    x = (noise(kernels, 5, 400) * (4 * noise(kernels, 5, 400)).exp()).clamp(-448, 448)[:, :384]
    x[:, ::128] = 448
    codes, scales = fp8.round_activations(x, spans)
    assert torch.equal(codes[:5], x.to(torch.float8_e4m3fn).view(torch.uint8))
    assert (scales[:, :5] == 1).all()
    assert not codes[5:].any()


@pytest.mark.parametrize("by_block", [False, True])
def test_fp8_runs_on_tensor_cores(device, dtype, by_block):
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    if dtype == torch.float32 or not (major == 9 if by_block else (major, minor) >= (8, 9)):
        pytest.skip("needs FP8 tensor cores")
    kernels = TritonKernels(device, dtype)
    weight = noise(kernels, 272, 640) / 25
    matrix = Grouped(dtype, "e4m3", 128 if by_block else None, "bfloat16").encode(weight)
    linear = kernels.pack(matrix, noise(kernels, 272))
    assert isinstance(linear, fp8.Fp8Linear)
    for tokens in 1, 7, 300:
        x = noise(kernels, tokens, 640)
        expected = ReferenceKernels(device, dtype).linear(x, linear)
        assert (kernels.linear(x, linear) - expected).norm() < 0.04 * expected.norm()
        assert_close(kernels.logits(x, linear).to(dtype), expected)
