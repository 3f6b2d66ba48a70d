"""A kernel that is wrong, or that does not compile, is replaced before it computes any answer."""

from contextlib import contextmanager

import pytest
import torch

from shoal.worker.checks import Checks
from shoal.worker.formats.grouped import Grouped
from shoal.worker.kernels import load_kernels
from shoal.worker.kernels.operands import Norm
from shoal.worker.kernels.triton import TritonKernels, checked, fp8
from shoal.worker.kernels.triton.sampling import TritonSampling
from tests.kernels_triton.cases import Contexts, Shape
from tests.simulated_cuda import engines
from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.engines import assert_same_answers, serve
from tests.simulated_cuda.quick_kernels import use_quick_kernels
from tests.worker.families import save_case

GPU = torch.device("cuda", 0)


def too_large(operation):
    return lambda *arguments, **options: operation(*arguments, **options) * 1.1


def idle(operation):
    return lambda *_: None


def uncompilable(operation):
    def fail(*_):
        raise RuntimeError("out of resource: shared memory")

    return fail


def one_off(operation):
    return lambda *arguments: operation(*arguments) + 1


def misplaced(operation):
    def choose(*arguments):
        choice = operation(*arguments)
        choice.order.copy_(choice.order.flip(0))
        return choice

    return choose


@contextmanager
def serve_with(monkeypatch, folder, faults, **settings):
    """Yields the `LLM` and its rank."""

    def plant(patch):
        use_quick_kernels(patch)
        for name, fault in faults.items():
            owner = TritonSampling if name == "draw" else TritonKernels
            patch.setattr(owner, name, fault(getattr(owner, name)))

    monkeypatch.setattr(engines, "use_quick_kernels", plant)
    with serve(folder, **settings) as llm:
        yield llm, llm._engine.running.ranks.leader


def failed(checks):
    return sorted(check.name for check in checks.made if check.fault)


@pytest.mark.parametrize(
    ("case", "faults", "parts", "has_graphs"),
    [
        (
            "llama",
            {"add_rms_norm": too_large, "activate": uncompilable, "logits": too_large},
            ["activations", "float products", "norms"],
            True,
        ),
        ("llama", {"attend_with": too_large}, ["attention"], False),
        ("mistral", {"rotate_and_write": too_large}, ["KV writes"], False),
        (
            "qwen3_moe",
            {"choose": misplaced, "mix": too_large},
            ["routing", "sums of experts"],
            True,
        ),
        (
            "deepseek_v3",
            {
                "rotate_and_write_latent": too_large,
                "grouped_linear": too_large,
                "choose_all": misplaced,
            },
            ["KV writes", "experts", "routing"],
            False,
        ),
        (
            "qwen3_next",
            {"convolve": too_large, "recur": too_large, "gate": too_large},
            ["activations", "convolutions", "recurrences"],
            False,
        ),
    ],
)
def test_answers_are_right_without_the_parts_that_fail(
    tmp_path, monkeypatch, caplog, case, faults, parts, has_graphs
):
    model = save_case(tmp_path, case)
    with serve_with(monkeypatch, tmp_path, faults, deterministic=True) as (llm, rank):
        assert_same_answers(llm, model, lengths=(11, 3), max_new_tokens=3)
        assert (Launch("graph") in GPUS[0].log) == rank.kernels.capturable == has_graphs
        assert failed(rank.checks) == parts
        assert rank.kernels.name == f"triton (without {', '.join(parts)})"
        assert not rank.repeatable
    assert all(f"{part} failed its check" in caplog.text for part in parts)


def test_a_model_checks_what_it_uses_and_stays_repeatable_without_some_parts(llama, monkeypatch):
    folder, model = llama
    faults = {"copy_blocks": idle, "draw": one_off}
    with serve_with(monkeypatch, folder, faults, deterministic=True) as (llm, rank):
        sampled = llm.submit([5, 6, 7], max_new_tokens=3, temperature=1e-3, seed=1).result(120)
        greedy = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3)[0, 3:].tolist()
        assert sampled.token_ids == greedy
        assert failed(rank.checks) == ["block copies", "sampling"]
        names = [check.name for check in rank.checks.made]
        used = ["attention", "split attention", "KV writes", "norms", "float products"]
        assert all(names.count(name) == 1 for name in used)
        assert not {"experts", "routing", "recurrences", "int8 products"} & set(names)
        assert rank.repeatable


def test_wrong_splits_leave_attention_on_triton(monkeypatch):
    use_quick_kernels(monkeypatch)
    sound, splits = TritonKernels.attend_with, []

    def attend_with(*arguments, split, flash):
        splits.append(split)
        return sound(*arguments, split=split, flash=flash) * (1 + 1e-6 * split)

    monkeypatch.setattr(TritonKernels, "attend_with", attend_with)
    kernels = load_kernels(GPU, torch.float32, threads=1, deterministic=True)
    kernels.attend(*Contexts(kernels, Shape(), [9]).arguments({0: range(9)}))
    assert splits[-2:] == [True, False]
    assert kernels.name == "triton (without split attention)"
    assert kernels.repeatable
    assert kernels.capturable


@pytest.mark.parametrize("wrong", [[], ["FP8 tensor cores"], ["FP8 tensor cores", "e4m3 products"]])
def test_an_fp8_product_falls_to_triton_and_then_to_torch(monkeypatch, wrong):
    for owner, function in [(torch, "_scaled_mm"), (TritonKernels, "_multiply")][: len(wrong)]:
        monkeypatch.setattr(owner, function, too_large(getattr(owner, function)))
    torch.manual_seed(0)
    monkeypatch.setattr(
        checked, "tokens_for_each_tiling", lambda *_: [3]
    )  # the interpreter is slow
    checks, x = Checks(), torch.randn(3, 32).half()
    kernels = load_kernels(GPU, x.dtype, threads=1, checks=checks)
    matrix = Grouped(x.dtype, "e4m3").encode(torch.randn(16, 32))
    linear, expected = kernels.pack(matrix), x.float() @ matrix.decode(torch.float32).T
    assert isinstance(linear, fp8.Fp8Linear)
    error = (kernels.linear(x.to(GPU), linear).cpu() - expected).norm() / expected.norm()
    assert error < (0.002 if wrong else 0.04)
    assert failed(checks) == wrong


def test_tensor_cores_that_refuse_a_lone_token_are_replaced_before_any_decode(monkeypatch):
    sound = torch._scaled_mm

    def scaled_mm(x, *operands, **options):
        if len(x) == 1:
            raise RuntimeError("Invalid scaling configuration")
        return sound(x, *operands, **options)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(checked, "tokens_for_each_tiling", lambda *_: [3])
    checks, x = Checks(), torch.ones(3, 32).half()
    kernels = load_kernels(GPU, x.dtype, threads=1, checks=checks)
    linear = kernels.pack(Grouped(x.dtype, "e4m3").encode(torch.ones(16, 32)))
    kernels.linear(x.to(GPU), linear)
    assert failed(checks) == ["FP8 tensor cores"]
    assert kernels.linear(x[:1].to(GPU), linear).tolist() == [[32.0] * 16]


def test_parts_that_failed_on_another_rank_are_replaced_untried():
    checks = Checks()
    kernels = load_kernels(
        GPU, torch.float32, threads=1, checks=checks, without=["norms", "CUDA graphs"]
    )
    x = torch.full((1, 8), 3.0, device=GPU)
    normed = kernels.add_rms_norm(x, None, Norm(torch.ones(8, device=GPU), 0.0))
    assert normed.tolist() == [pytest.approx([1.0] * 8)]
    assert Launch("norm_kernel") not in GPUS[0].log
    assert (kernels.name, checks.made) == ("triton (without norms)", [])
