"""Compiles every kernel for a GPU that is not there, and prints a line of JSON for each binary.

    python -m tests.kernels_triton.compile_kernels 90 bfloat16

First come the hot binaries, which popular models run in bfloat16. Each dtype adds rarer variants.
The product's own code makes the launches, so the binaries are those that a real GPU would get.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from shoal.engine.sampling.ops import Filter
from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.kernels.low_rank.bank import RowSlots
from shoal.worker.kernels.low_rank.sites import Origin, StoredPart
from shoal.worker.kernels.operands import Norm
from shoal.worker.kernels.routing import RoutingRule
from shoal.worker.kernels.triton import TritonKernels, attention, flash_attention, fp8, rowwise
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


def stack_bytes(cubin):
    """As ptxas has recorded it. Triton's kernels have a stack only for the registers they spill."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_instead_of_launching(architecture):
    """Returns the facts of each binary so far, by its hash."""
    target, seen = GPUTarget("cuda", architecture, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    attention.has_early_cores = lambda device: architecture < 90
    launch = triton.JITFunction.run

    def run(self, *args, grid, warmup, **kwargs):
        binary = launch(self, *args, grid=grid, warmup=True, **kwargs)
        if binary.hash not in seen:
            facts = {"shared": binary.metadata.shared, "spilled": stack_bytes(binary.asm["cubin"])}
            seen[binary.hash] = {"kernel": binary.name, **facts}

    triton.JITFunction.run = run
    return seen


def count(seen):
    return Counter(facts["kernel"] for facts in seen.values())


def attend(kernels, shape, seen):
    contexts = Contexts(kernels, shape, [600, 80] + [16] * 14)
    kernels.attend(*contexts.arguments({0: range(599, 600), 1: range(80)}))
    kernels.attend(*contexts.arguments({0: range(599, 600)}))
    binaries = len(seen)
    kernels.attend(*contexts.arguments({index: range(15, 16) for index in range(16)}))
    kernels.attend(*contexts.arguments({1: range(16)}))
    assert len(seen) == binaries, "the shape of a batch led to a new binary"
    if shape is GEMMA4:
        *operands, batch = contexts.arguments({0: range(599, 600), 1: range(80)})
        kernels.attend(*operands, replace(batch, last_keys=batch.positions))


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
        span = range(79, 80) if tokens == 1 else range(80)
        kernels.attend(*Contexts(kernels, shape, [80]).arguments({0: span}))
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


def run_adapted(kernels, seen, hot=False):
    """The hot ones are a plain product's. The others are a table's, and those of experts."""
    bank = kernels.adapters
    part = StoredPart("weight", (256, 256), range(256), range(256))
    table = kernels.pack(matrix(kernels, noise(kernels, 256, 256)))
    linear, table = (
        bank.attach(table, Origin.joining([part], use=u)) for u in ("tokens", "lookup")
    )
    mixture = random_mixture(kernels, Floats(kernels.dtype), RoutingRule(32, 4), "silu", 256, 128)
    stack = bank.attach_stack(mixture.gate_up, Origin.joining([part]))
    bank.open(3)
    bank.select(RowSlots(*[ints(kernels, [0] * 300)] * 2))
    binaries = []
    for tokens in 1, 16, 300:
        x = noise(kernels, tokens, 256)
        kernels.adapted(x, x, linear)
        binaries.append(len(seen))
    assert len(set(binaries)) == 1, "the size of a batch led to a new binary"
    if not hot:
        kernels.adapted(x, ints(kernels, [0] * 300), table)
        kernels.project_grouped(x, stack, kernels.route(x, mixture.router, mixture.rule), "silu")
    bank.select(None)


def launch_everything(dtype, seen):
    cpu = torch.device("cpu")
    fast, exact = TritonKernels(cpu, dtype), TritonKernels(cpu, dtype, deterministic=True)
    for shape in LLAMA, WIDEST, CROSS:
        attend(fast, shape, seen)
        before = count(seen)["attention_kernel"]
        if dtype != torch.float32 or shape is LLAMA:  # float32 has the same tiles in both modes
            attend(exact, shape, seen)
            added = count(seen)["attention_kernel"] - before
            assert added <= 1, "prefill and decode must share a binary"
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
    run_adapted(fast, seen)
    run_recurrent(fast, seen)


def sample(vocab_size):
    ops, scores = (
        TritonKernels(torch.device("cpu"), torch.float32).sampling_ops,
        torch.zeros(1, vocab_size),
    )
    ops.keep_allowed(scores, [0], np.zeros((1, vocab_size // 32 * 4 + 4), np.uint8))
    ops.warp(scores, [Filter(top_p=0.9)])
    ops.draw(scores, [0.5])


def launch_hot(seen):
    """At least one binary of every kernel."""
    cpu, dtype = torch.device("cpu"), torch.bfloat16
    fast, exact = TritonKernels(cpu, dtype), TritonKernels(cpu, dtype, deterministic=True)
    sample(128_256)
    attend(fast, LLAMA, seen)
    attend(exact, LLAMA, seen)
    arguments = Contexts(fast, LLAMA, [80]).arguments({0: range(80)})
    flash_attention.varlen = SimpleNamespace(varlen_attn_out=lambda *_, **__: None)
    fast.attend_with(*arguments, split=True, flash=True)
    qkv, rotation, cache, spec, batch = rotary_arguments(fast, LLAMA, [0, 1], normed=False)
    fast.rotate_and_write(qkv, rotation, cache, spec, batch)
    fast.write_kv(*noise(fast, 2, 2, 2, 128), cache, batch.slots)
    fast.rotate_and_write_latent(*latent_arguments(fast, DEEPSEEK, [0, 1]))
    fast.copy_blocks(noise(fast, 2, 2, 64).view(torch.uint8), ints(fast, [0, 1]).view(1, 2))
    x = noise(fast, 300, 4096)
    fast.add_rms_norm(x, x, Norm(x[0].float(), 1e-5))
    rowwise.gate(x, x, "silu")
    fp8.round_activations(x, 1)
    exact.linear(x, exact.pack(matrix(exact, x[:64]), x[0, :64]))
    int4 = fast.pack(Grouped(dtype, *CODED["int4 with zeros"]).encode(x[:64]))
    for tokens in 1, 300:
        fast.linear(x[:tokens], int4)
    fast.choose_all(2, 16)
    run_adapted(fast, seen, hot=True)
    mixture = random_mixture(fast, Floats(dtype), RoutingRule(32, 4), "silu", 256, 128)
    for tokens in 1, 300:
        mixture(noise(fast, tokens, 256), [], fast, Solo())
    run_recurrent(fast, seen)


if __name__ == "__main__":
    architecture, *dtypes = sys.argv[1:]
    seen = compile_instead_of_launching(int(architecture))
    launch_hot(seen)
    hot = set(seen)
    for name in dtypes:
        launch_everything(getattr(torch, name), seen)
        sample(259 if name == "float32" else 50_257)
    for key, facts in seen.items():
        print(json.dumps({**facts, "hot": key in hot, "hash": key}))
