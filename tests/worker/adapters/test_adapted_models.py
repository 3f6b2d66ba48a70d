"""Adapters give PEFT's logits on every kind of model, and the same bits on any number of ranks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from shoal.worker.formats import format_for
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.sharding import Division
from shoal.worker.ranks.adapters import RankAdapters
from tests.worker.driver import Driver, expected_logits, ints, random_tokens
from tests.worker.families import CASES, save_case, save_family
from tests.worker.formats.writers import quantize
from tests.worker.lora import edited, everything, save_adapter
from tests.worker.models.test_text_decoders import save_wrapper
from tests.worker.threads import ThreadRanks

SEQUENCES = random_tokens([17, 7, 9], 259)
QUANTIZABLE = {"intermediate_size": 160, "moe_intermediate_size": 64, "num_key_value_heads": 2}


class AdaptedDriver(Driver):
    """The first sequence has slot 0, the second none, and the third slot 1."""

    slots = (0, -1, 1)

    def plan(self, spans, copies=()):
        slots = ints([self.slots[index] for index in spans])
        return replace(super().plan(spans, copies), adapter_slots=slots)


def with_adapters(root, ranks=1, **settings):
    runner = ThreadRanks(root / "model", ranks, **settings)
    leader = runner.ranks[0]
    group = SimpleNamespace(
        leader=leader,
        settings=leader.spec.settings,
        memory_plan=leader.memory_plan,
        checkpoint=leader._checkpoint,
        dtype=leader.kernels.dtype,
        command=lambda command: runner._on_all(command.run),
    )
    store = RankAdapters(group)
    for slot, name in enumerate("ab"):
        list(store.install(slot, store.examine(name, str(root / name))[1]))
    return runner


def logits(root, ranks=1, chunk=13, **settings):
    return AdaptedDriver(with_adapters(root, ranks, **settings), SEQUENCES).logits(chunk)


def save_two(root, model, **config):
    first = save_adapter(root / "a", model, seed=1, r=3, **config)
    return first, model, save_adapter(root / "b", model, seed=2, r=18, use_rslora=True, **config)


def assert_close(actual, models, tolerance=1e-3):
    for own, model, tokens in zip(actual, models, SEQUENCES, strict=True):
        [expected], [plain] = (expected_logits(each, [tokens]) for each in (model, models[1]))
        limit = tolerance * expected.std().item()
        torch.testing.assert_close(own, expected, rtol=0, atol=limit)
        assert model is models[1] or (expected - plain).abs().max() > 3 * limit


# The others repeat a body that one of these has.
@pytest.mark.parametrize(
    "case",
    [
        *("llama", "llama, biases", "phi3", "gemma3", "gemma4", "gemma4_text", "llama4_text"),
        *("mixtral", "glm4_moe", "gpt_oss", "deepseek_v3", "deepseek_v2", "qwen3_next"),
        *("qwen3_5_text", "nemotron_h, latent experts", "granitemoehybrid", "lfm2_moe"),
    ],
)
def test_every_matrix_of_a_family(tmp_path, case):
    assert case in CASES
    models = save_two(tmp_path, save_case(tmp_path / "model", case))
    assert_close(logits(tmp_path), models)
    alone, divided = (logits(tmp_path, *how, dtype="bfloat16") for how in ((1, 13), (3, 2)))
    assert all(map(torch.equal, alone, divided))


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("deepseek_v3", "all-linear"),
        ("mixtral", ["w1", "w3", "gate"]),
        ("qwen3_moe", ["down_proj"]),
    ],
)
def test_modules_that_peft_takes_to_mean_stacks_of_experts(tmp_path, case, targets):
    models = save_two(tmp_path, save_case(tmp_path / "model", case), target_modules=targets)
    assert models[0].active_peft_config.target_parameters
    assert_close(logits(tmp_path), models)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_a_row_with_no_adapter_keeps_its_bits(tmp_path, dtype):
    models = save_two(tmp_path, save_case(tmp_path / "model", "llama, biases"))
    runner = with_adapters(tmp_path, dtype=dtype)
    mixed = AdaptedDriver(runner, SEQUENCES).logits()
    assert_close(mixed, models, tolerance=0.15)
    assert mixed[1].equal(Driver(runner, SEQUENCES).logits()[1])


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen2_moe"])
def test_stock_modules(tmp_path, family):
    experts = {"num_experts": 5, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 24}
    model = save_family(tmp_path / "model", family, **experts if "moe" in family else {})
    models = save_two(tmp_path, model)
    for ranks in 1, 2:
        assert_close(logits(tmp_path, ranks), models)


@pytest.mark.parametrize("case", ["glm4_moe", "deepseek_v3"])
def test_plain_torch_and_inputs_that_ranks_cut(tmp_path, monkeypatch, case):
    monkeypatch.setenv("SHOAL_KERNELS", "reference")
    monkeypatch.setattr(Blueprint, "division", lambda self, rank: Division(rank, self.size, False))
    models = save_two(tmp_path, save_case(tmp_path / "model", case))
    assert_close(logits(tmp_path, 2), models)


@pytest.mark.parametrize("kind", ["awq", "fp8 in ragged blocks", "gptq in activation order"])
def test_a_checkpoint_that_is_quantized(tmp_path, kind):
    save_case(tmp_path / "model", "glm4_moe", **QUANTIZABLE)
    model = quantize(
        tmp_path / "model", kind, r"(0\.mlp\.(up|down)|1\.self_attn\..|experts\..*)_proj$"
    )
    models = save_two(tmp_path, model)
    assert_close(logits(tmp_path, 2), models)
    alone, divided = (logits(tmp_path, *how, dtype="bfloat16") for how in ((1, 13), (3, 2)))
    assert all(map(torch.equal, alone, divided))


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_a_base_that_is_rounded_at_load(tmp_path, kind):
    model, form = save_case(tmp_path / "model", "mistral"), format_for(kind, torch.float32)
    for name, weight in model.state_dict().items():
        if weight.dim() == 2:
            own = form if "layers" in name else form.for_tables()
            weight.copy_(own.encode(weight).decode(torch.float32))
    models = save_two(tmp_path, model, target_modules="all-linear")
    assert_close(logits(tmp_path, quantization=kind), models)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_vl"])
def test_one_made_for_a_multimodal_wrapper(tmp_path, model_type):
    model = save_wrapper(tmp_path / "model", model_type)
    models = save_two(tmp_path, model, task_type=None)
    assert_close(logits(tmp_path, images="off"), models)


def test_experts_that_were_modules_of_their_own(tmp_path):
    """transformers 4 had them so, and PEFT saved a pair of factors for each."""
    model = save_case(tmp_path / "model", "mixtral")
    targets = {"target_parameters": everything(model)["target_parameters"], "target_modules": []}
    models = save_two(tmp_path, model, **targets)
    for name, rank in ("a", 3), ("b", 18):
        with edited(tmp_path / name) as (config, tensors):
            config |= {"target_parameters": None, "target_modules": ["gate", "w1", "w2", "w3"]}
            stacked = dict(tensors)
            tensors.clear()
            for key, value in stacked.items():
                tensors |= _apart(key.replace(".mlp.", ".block_sparse_moe."), value, rank)
    assert_close(logits(tmp_path), models)


def _apart(key, value, rank):
    stem, is_stack, rest = key.partition(".experts.")
    if not is_stack:
        return {key: value}
    names, half = ["w1", "w3"] if "base_layer" in rest else ["w2"], rest.removeprefix("base_layer.")
    is_a = "lora_A" in half
    experts = value.split(rank) if is_a else value.unflatten(1, (rank, -1)).unbind(2)
    return {
        f"{stem}.experts.{number}.{name}.{half}": own if is_a else own.chunk(len(names))[index]
        for number, own in enumerate(experts)
        for index, name in enumerate(names)
    }
