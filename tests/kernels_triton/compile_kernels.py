"""Compiles every kernel for a GPU that is not there, and prints a line of JSON for each binary.

    python -m tests.kernels_triton.compile_kernels 90 bfloat16

The product's own code makes the launches, so the binaries are those that a real GPU would get.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from shoal.engine.sampling.ops import Filter
from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.kernels.interface import Norm
from shoal.worker.kernels.triton import TritonKernels, fp8, rowwise
from tests.kernels_triton.cases import (
    CODED,
    Contexts,
    Shape,
    ints,
    latent_arguments,
    matrix,
    noise,
    rotary_arguments,
)
from tests.worker.kernels.mixtures import GATES, RULES, random_mixture
from tests.worker.kernels.recurrences import RecurrentCase

LLAMA = Shape(groups=(4, 4), head_dim=128)
CHUNKED = Shape((5,), 128, window=8192, chunked=True, query_growth=(8192, 0.1))
WIDEST = Shape((3, 1), 256, 4, window=99, softcap=50.0, sinks=True)
DEEPSEEK = Shape((16,), 576, latent=512)
GEMMA4 = Shape((8,), 512)
CROSS = Shape((1,), 64, 256, causal=False, reach=128)


def compile_instead_of_launching(architecture):
    target, seen = GPUTarget("cuda", architecture, 32), set()
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    launch = triton.JITFunction.run

    def run(self, *args, grid, warmup, **kwargs):
        binary = launch(self, *args, grid=grid, warmup=True, **kwargs)
        if binary.hash not in seen:
            seen.add(binary.hash)
            facts = {"shared": binary.metadata.shared, "bytes": len(binary.asm["cubin"])}
            print(json.dumps({"kernel": binary.name, "hash": binary.hash, **facts}), flush=True)

    triton.JITFunction.run = run
    return seen


def attend(kernels, shape, seen):
    contexts = Contexts(kernels, shape, [600, 40] + [16] * 14)
    kernels.attend(*contexts.arguments({0: range(599, 600), 1: range(40)}))
    kernels.attend(*contexts.arguments({0: range(599, 600)}))
    binaries = len(seen)
    kernels.attend(*contexts.arguments({index: range(15, 16) for index in range(16)}))
    kernels.attend(*contexts.arguments({1: range(16)}))
    assert len(seen) == binaries, "the shape of a batch led to a new binary"


def run_experts(kernels, seen):
    """Each dtype tries another rule, format and gate."""
    rule, kind, gate = {
        torch.bfloat16: ("biased groups", Floats, GATES[0]),
        torch.float16: ("gated shared expert", Int8, GATES[2]),
        torch.float32: ("scales by expert", Floats, GATES[1]),
    }[kernels.dtype]
    mixture = random_mixture(
        kernels, kind(kernels.dtype), RULES[rule], gate, 256, 128, kind is Int8
    )
    for tokens in 1, 300:
        mixture(noise(kernels, tokens, 256), [], kernels, Solo())
    binaries = len(seen)
    for tokens in 16, 512:
        mixture(noise(kernels, tokens, 256), [], kernels, Solo())
    assert len(seen) == binaries, "the size of a batch led to a new binary"


def run_coded(kernels):
    """Each dtype tries other formats. The bfloat16 ones have the tiles that take most memory."""
    name, tokens, kv = {
        torch.bfloat16: ("int4 with zeros", 1, "fp8"),
        torch.float16: ("nvfp4", 300, "int8"),
        torch.float32: ("fp8", 1, None),
    }[kernels.dtype]
    x = noise(kernels, tokens, 4096)
    coded = Grouped(kernels.dtype, *CODED[name]).encode(noise(kernels, 64, 4096))
    kernels.linear(x, kernels.pack(coded))
    fp8.round_activations(x, 1 if tokens == 1 else 32)
    if kv:
        shape = replace(LLAMA, kv=kv)
        kernels.rotate_and_write(*rotary_arguments(kernels, shape, [0, 1], normed=False))
        span = range(39, 40) if tokens == 1 else range(40)
        kernels.attend(*Contexts(kernels, shape, [40]).arguments({0: span}))
    if kernels.dtype == torch.bfloat16:
        mxfp4 = Grouped(kernels.dtype, *CODED["mxfp4"])
        mixture = random_mixture(kernels, mxfp4, RULES["biased groups"], GATES[2], 256, 128)
        mixture(noise(kernels, 1, 256), [], kernels, Solo())
        latent = replace(DEEPSEEK, kv="fp8")
        kernels.rotate_and_write_latent(*latent_arguments(kernels, latent, [0, 1]))


def run_recurrent(kernels, seen):
    """Qwen3.5's sizes, or Nemotron's."""
    is_delta = kernels.dtype != torch.float16
    case = RecurrentCase(kernels, is_delta, 128, 128 if is_delta else 64, page=4096)
    for lengths in [1, 1], [40, 1]:
        case.run(kernels, lengths)
    binaries = len(seen)
    for lengths in [1] * 3, [16, 16, 16]:
        case.run(kernels, lengths)
    assert len(seen) == binaries, "the shape of a batch led to a new binary"


def launch_everything(dtype, seen):
    cpu = torch.device("cpu")
    fast, exact = TritonKernels(cpu, dtype), TritonKernels(cpu, dtype, deterministic=True)
    for shape in LLAMA, WIDEST, CROSS:
        attend(fast, shape, seen)
        binaries = len(seen)
        if dtype != torch.float32 or shape is LLAMA:  # float32 has the same tiles in both modes
            attend(exact, shape, seen)
            assert len(seen) == binaries + 2, "prefill and decode must share a binary, and a merge"
    if dtype == torch.bfloat16:
        attend(fast, CHUNKED, seen)
        attend(fast, DEEPSEEK, seen)
        attend(fast, GEMMA4, seen)
    fast.choose_all(2, 16)
    fast.rotate_and_write_latent(*latent_arguments(fast, DEEPSEEK, [0, 1]))
    for shape, normed, turning in (LLAMA, False, 1), (CHUNKED, False, 0), (WIDEST, True, 0.75):
        qkv, rotation, cache, spec, batch = rotary_arguments(
            fast, shape, [0, 1], normed, turning=turning
        )
        fast.rotate_and_write(qkv, rotation, cache, spec, batch)
    gemma4 = {"value_norm": rotation.key_norm}, {"key_norm": None, "stores_kv": False}
    for changes in gemma4 * (dtype == torch.bfloat16):
        fast.rotate_and_write(qkv, replace(rotation, **changes), cache, spec, batch)
    fast.write_kv(*noise(fast, 2, 2, 2, 256), cache, batch.slots)
    fast.copy_blocks(noise(fast, 2, 2, 64).view(torch.uint8), ints(fast, [0, 1]).view(1, 2))
    x = noise(fast, 300, 4096)
    for update in None, x:
        fast.add_rms_norm(x, update, Norm(x[0].float(), 1e-5))
    for factor, kind in (x, "silu"), (x, "gelu_tanh"), (None, "relu2"):
        rowwise.gate(factor, x, kind)
    exact.linear(x, exact.pack(matrix(exact, x[:64]), x[0, :64]))
    exact.logits(x, exact.pack(matrix(exact, x[:67])))
    for tokens in 1, 64, 300:
        fast.linear(x[:tokens], fast.pack(matrix(fast, x[:64], "int8")))
    run_experts(fast, seen)
    run_coded(fast)
    run_recurrent(fast, seen)


def sample():
    ops = TritonKernels(torch.device("cpu"), torch.float32).sampling_ops
    for vocab_size in 259, 50_257, 128_256:
        ops.warp(scores := torch.zeros(1, vocab_size), [Filter(top_p=0.9)])
        ops.draw(scores, [0.5])


if __name__ == "__main__":
    architecture, *dtypes = sys.argv[1:]
    seen = compile_instead_of_launching(int(architecture))
    sample()
    for name in dtypes:
        launch_everything(getattr(torch, name), seen)
