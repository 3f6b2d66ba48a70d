"""Coded weights and rounded KV run in graphs, and FP8 products go to the tensor cores."""

import pytest
import torch

from shoal.worker import LLM
from shoal.worker.formats.grouped import Grouped
from shoal.worker.kernels.triton import TritonKernels, fp8
from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.engines import OVERLAPPED, SMALL, assert_decodes_within, serve
from tests.worker.families import save_case

GPU = torch.device("cuda", 0)


def launched(name):
    return Launch(name) in GPUS[0].log


@pytest.mark.parametrize("by_block", [False, True])
def test_an_fp8_product_is_near_that_of_the_decoded_weight(by_block):
    torch.manual_seed(0)
    weight, bias, x = (torch.randn(shape).half() for shape in ([32, 256], [32], [3, 256]))
    matrix = Grouped(x.dtype, "e4m3", 128 if by_block else None, "bfloat16").encode(weight)
    expected = x.float() @ matrix.decode(torch.float32).T + bias
    kernels = TritonKernels(GPU, x.dtype)
    linear = kernels.pack(matrix, bias)
    assert isinstance(linear, fp8.Fp8Linear)
    assert (
        0.01 < (kernels.linear(x.to(GPU), linear).cpu() - expected).norm() / expected.norm() < 0.04
    )
    assert (kernels.logits(x.to(GPU), linear).cpu() - expected).norm() < 0.002 * expected.norm()


@pytest.mark.parametrize("reason", ["float32", "deterministic", "odd size", "A100"])
def test_other_fp8_products_widen_the_weight(reason, monkeypatch):
    if reason == "A100":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    dtype = torch.float32 if reason == "float32" else torch.float16
    matrix = Grouped(dtype, "e4m3").encode(torch.ones(17 if reason == "odd size" else 16, 32))
    linear = TritonKernels(GPU, dtype, reason == "deterministic").pack(matrix)
    assert not isinstance(linear, fp8.Fp8Linear)


@pytest.mark.parametrize(
    ("case", "weights", "kv"), [("qwen3_moe", "int4", "int8"), ("llama", "fp8", "fp8")]
)
def test_a_decode_is_one_graph(tmp_path, case, weights, kv):
    save_case(tmp_path, case, hidden_size=96, head_dim=16)
    settings = {"dtype": "float16", "quantization": weights, "kv_cache_dtype": kv}
    options = {"max_new_tokens": 2, "logprobs": 0, "prompt_logprobs": 0}
    with serve(tmp_path, **settings) as llm:
        assert launched("_scaled_mm") == (weights == "fp8")
        assert_decodes_within(llm, OVERLAPPED)
        actual = llm.submit([5, 6, 7, 8], **options).result(120)
    with LLM(tmp_path, **SMALL | settings | {"device": "cpu"}) as llm:
        expected = llm.submit([5, 6, 7, 8], **options).result(120)
    ours, theirs = ([x.logprob for x in r.prompt_logprobs[1:]] for r in (actual, expected))
    assert ours == pytest.approx(theirs, abs=0.15)
