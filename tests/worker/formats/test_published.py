"""A quantized checkpoint gives the logits of the weights that it decodes to."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.interface import pieces_of
from shoal.worker.formats.published import scheme_of
from shoal.worker.formats.published.weights import QuantizedWeights
from shoal.worker.loading.weights import LoadedWeights
from shoal.worker.models import decide, draw_blueprint
from shoal.worker.models.heads.choice import with_head
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.sharding import Division
from tests.worker.driver import Driver, assert_matches, expected_logits, random_tokens
from tests.worker.families import save_case, save_family
from tests.worker.formats.writers import WRITERS, as_transformers_runs, quantize, rewrite
from tests.worker.loading.edits import edit_config
from tests.worker.models.test_text_decoders import save_wrapper
from tests.worker.threads import ThreadRanks

SIZES = {"intermediate_size": 160, "num_key_value_heads": 2, "num_hidden_layers": 1}
EXPERTS = SIZES | {"moe_intermediate_size": 64, "num_hidden_layers": 2}


def sum_over_ranks(monkeypatch):
    monkeypatch.setattr(Blueprint, "division", lambda self, rank: Division(rank, self.size, False))


def scheme_for(settings):
    config = AutoConfig.for_model("llama", quantization_config=settings)
    return scheme_of(config, torch.float32)


@pytest.mark.parametrize("kind", WRITERS)
def test_any_slice_decodes_as_its_maker_says_and_stays_small(kind, monkeypatch):
    monkeypatch.setattr("shoal.worker.formats.published.weights._LEAST_WEIGHTS_IN_A_RUN", 5000)
    torch.manual_seed(0)
    tensors, expected = WRITERS[kind].write(torch.randn(96, 384) * torch.rand(96, 1))
    scheme = scheme_for(WRITERS[kind].config)
    weights = QuantizedWeights(LoadedWeights({f"a.{k}": v for k, v in tensors.items()}), scheme)
    assert list(weights.shapes) == ["a.weight"]
    for rows in range(96), range(3, 70), range(9, 9):
        for columns in range(384), range(64, 200), range(48, 384), range(7, 22):
            matrix = Floats(torch.float32).read(weights, "a.weight", [96, 384], rows, columns)
            own = expected[rows.start : rows.stop, columns.start : columns.stop]
            torch.testing.assert_close(matrix.decode(torch.float32), own, rtol=1e-6, atol=1e-7)
    (half,) = pieces_of(weights.packed("a.weight", [96, 384], None, range(16)))
    assert scheme.reorders_inputs or half.matrix.parts[0].shape[1] <= 16, "a cut is not padded"
    (piece,) = pieces_of(weights.packed("a.weight", [96, 384]))
    held, planned = (
        sum(p.nbytes for p in piece.matrix.parts),
        scheme.format_of("a").num_bytes(96, 384),
    )
    assert held == pytest.approx(planned, rel=0.16)
    assert held < 1.2 * sum(tensor.nbytes for tensor in tensors.values()) + 8 * 96 * 8


@pytest.mark.parametrize("kind", WRITERS)
def test_the_fused_decoder_on_one_rank_and_on_three(tmp_path, kind):
    save_family(tmp_path, "llama", **SIZES, attention_bias=True)
    model = quantize(tmp_path, kind)
    for ranks in 1, 3:
        runner = ThreadRanks(tmp_path, ranks)
        assert runner.ranks[0].unused_note is None
        assert_matches(runner, model, lengths=[9])


@pytest.mark.parametrize("kind", WRITERS)
def test_in_16_bits_no_chunking_or_rank_count_changes_a_bit(tmp_path, kind):
    """Activations are rounded then. The engine drafts unasked only for a model that repeats."""
    save_case(tmp_path, "glm4_moe", **EXPERTS)
    quantize(tmp_path, kind, r"(layers\.0\.mlp|1\.self_attn|experts)\..*_proj$")
    results = []
    for ranks, chunk in (1, 13), (3, 2):
        runner = ThreadRanks(tmp_path, ranks, dtype="bfloat16")
        assert all(rank.repeatable for rank in runner.ranks)
        results.append(Driver(runner, random_tokens([12], 259)).logits(chunk)[0])
    assert results[0].equal(results[1])


@pytest.mark.parametrize("kind", ["fp8 in ragged blocks", "awq", "gptq in activation order"])
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "qwen2_moe"])
def test_inputs_that_ranks_cut_and_stock_modules(tmp_path, monkeypatch, kind, family):
    sum_over_ranks(monkeypatch)
    experts = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    sizes = SIZES | {"num_key_value_heads": 6} | (experts if "moe" in family else {})
    save_family(tmp_path, family, **sizes)
    model = quantize(tmp_path, kind)
    assert_matches(ThreadRanks(tmp_path, 3), model, lengths=[9])


@pytest.mark.parametrize(
    ("case", "kind", "modules", "sizes"),
    [
        ("glm4_moe", "fp8 in ragged blocks", r"_proj$", {"moe_intermediate_size": 96}),
        ("glm4_moe", "gptq in activation order", r"_proj$", {}),
        ("glm4_moe", "nvfp4", r"_proj$", {}),
        ("deepseek_v3", "fp8 in ragged blocks", r"_proj\w*$", {}),
        ("deepseek_v3", "w4a16", r"experts\.\d+\.\w+$", {}),
        ("qwen3_5_moe_text", "fp8 by channel", r"(q_proj|qkv|_z|experts\.\d+\.\w+)$", {}),
        ("qwen3_5_moe_text", "fp8 by tensor", r"(_proj|mlp.gate|lm_head)$", {}),
        ("llama", "w4a16", r"(k_proj|up_proj|embed_tokens)$", {}),
    ],
)
def test_experts_and_formats_mixed_with_floats(tmp_path, case, kind, modules, sizes):
    if "qwen" in case:
        sizes = {"num_hidden_layers": 3, "shared_expert_intermediate_size": 64}
    save_case(tmp_path, case, **EXPERTS | sizes)
    model = quantize(tmp_path, kind, modules)
    for ranks in 1, 2:
        assert_matches(ThreadRanks(tmp_path, ranks), model, lengths=[9])


@pytest.mark.parametrize(("kind", "most"), [("fp8 by channel", 0.002), ("w8a8", 0.025)])
def test_in_16_bits_only_rounded_activations_add_an_error(tmp_path, kind, most):
    """The weights are small and every expert is used. Wide random weights would treble any
    rounding, and a token that it sent to another expert would be off by half."""
    steady = {"initializer_range": 0.05, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    save_case(tmp_path, "deepseek_v3", **EXPERTS | steady)
    model, tokens = quantize(tmp_path, kind, r"_proj\w*$"), random_tokens([30], 259)
    (actual,) = Driver(ThreadRanks(tmp_path, dtype="float16"), tokens).logits()
    (expected,) = expected_logits(model, tokens)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < most


@pytest.mark.parametrize("hidden_act", ["silu", "relu"], ids=["fused", "stock"])
def test_a_stack_of_experts_in_fp8(tmp_path, hidden_act):
    model = save_case(tmp_path, "mixtral", **SIZES, hidden_act=hidden_act)
    writer, stored = WRITERS["fp8 in ragged blocks"], model.state_dict()
    for name in [name for name in stored if ".experts." in name]:
        tensors, decoded = zip(*map(writer.write, stored[name]), strict=True)
        stored[name].copy_(torch.stack(decoded))
        for key in "weight", "weight_scale_inv":
            stored[name + key.removeprefix("weight")] = torch.stack([each[key] for each in tensors])
    rewrite(tmp_path, stored, writer.config)
    assert_matches(ThreadRanks(tmp_path, 2), model, lengths=[9])


def test_qwen3_vls_stacks_are_transposed_in_fp8_too(tmp_path):
    model = save_wrapper(tmp_path, "qwen3_vl_moe")
    writer, stored = WRITERS["fp8 in ragged blocks"], model.state_dict()
    for name in [name for name in stored if ".experts." in name]:
        tensors, decoded = zip(*map(writer.write, stored[name]), strict=True)
        stored[name].copy_(torch.stack(decoded))
        for key in "weight", "weight_scale_inv":
            stack = torch.stack([each[key] for each in tensors])
            stored[name + key.removeprefix("weight")] = stack.mT
    rewrite(tmp_path, stored, writer.config)
    assert_matches(ThreadRanks(tmp_path, 2), model, lengths=[9])


@pytest.mark.parametrize(
    ("kind", "algorithm"), [("fp8 by tensor", "FP8"), ("modelopt nvfp4", "NVFP4")]
)
def test_modelopts_stacks_of_llama_4_have_one_scale_for_all_experts(tmp_path, kind, algorithm):
    model = save_case(tmp_path, "llama4_text", intermediate_size=32)
    stored = model.state_dict()
    for name in [name for name in stored if ".experts." in name]:
        count = len(stored[name])
        tensors, decoded = WRITERS[kind].write(stored[name].mT.flatten(0, 1))
        stored[name].copy_(decoded.unflatten(0, (count, -1)).mT)
        for key, tensor in tensors.items():
            stack = tensor.unflatten(0, (count, -1)).mT if tensor.dim() else tensor
            stored[name if key == "weight" else f"{name}_{key}"] = stack
    rewrite(tmp_path, stored, {"quant_library": "modelopt", "quant_algo": algorithm})
    runner = ThreadRanks(tmp_path, 2)
    assert runner.ranks[0].unused_note is None
    assert_matches(runner, model, lengths=[9])


@pytest.mark.parametrize("case", ["mixtral", "gpt_oss"], ids=["in halves", "interleaved"])
def test_a_stack_in_nvfp4_may_scale_gates_and_ups_apart(tmp_path, case):
    model = save_case(tmp_path, case, intermediate_size=32)
    writer, stored = WRITERS["modelopt nvfp4"], model.state_dict()
    halves = (
        [slice(0, None, 2), slice(1, None, 2)] if case == "gpt_oss" else [slice(32), slice(32, 64)]
    )
    oriented = (lambda stack: stack.mT) if case == "gpt_oss" else (lambda stack: stack)
    for name in [name for name in stored if name.endswith("gate_up_proj")]:
        floats, tensors = oriented(stored[name]), {}
        for half, factor in zip(halves, (1, 3), strict=True):
            written, decoded = zip(*map(writer.write, factor * floats[:, half]), strict=True)
            floats[:, half] = torch.stack(decoded)
            for key in "weight", "weight_scale":
                part = torch.stack([each[key] for each in written])
                tensors.setdefault(key, part.new_empty(len(part), 64, part.shape[2]))[:, half] = (
                    part
                )
            scales = torch.stack([each["weight_scale_2"] for each in written])
            tensors.setdefault("both", []).append(scales)
        stored[name] = oriented(tensors["weight"])
        stored[f"{name}_weight_scale"] = oriented(tensors["weight_scale"])
        stored[f"{name}_weight_scale_2"] = torch.stack(tensors["both"], 1)
    rewrite(tmp_path, stored, writer.config)
    assert_matches(ThreadRanks(tmp_path, 2), model, lengths=[9])


@pytest.mark.parametrize(
    ("family", "sizes", "kind", "modules"),
    [
        ("t5", {"d_model": 64, "d_ff": 96, "d_kv": 32}, "w4a16", r"\.([qkvo]|wi|wo)$"),
        ("bart", {}, "fp8 by channel", r"(_proj|fc\d)$"),
    ],
)
def test_encoder_decoders(tmp_path, family, sizes, kind, modules):
    save_family(tmp_path, family, **sizes)
    floats = ThreadRanks(tmp_path).blueprint.footprint(0).weights
    model, runner = quantize(tmp_path, kind, modules), ThreadRanks(tmp_path, 2)
    assert runner.ranks[0].unused_note is None
    assert_matches(runner, model, lengths=[9], source_lengths=[5])
    assert ThreadRanks(tmp_path).blueprint.footprint(0).weights < 0.7 * floats


def decoded_from(tensors, settings, shape):
    stored = LoadedWeights({f"a.{key}": tensor for key, tensor in tensors.items()})
    return QuantizedWeights(stored, scheme_for(settings)).read("a.weight", shape)


@pytest.mark.parametrize(
    ("algorithm", "block", "shape", "dtype"),
    [
        ("FP8_PB_WO", (128, 128), (2, 1, 3, 1), torch.float32),
        ("MXFP8", (1, 32), (256, 12), torch.float8_e8m0fnu),
    ],
)
def test_modelopts_fp8_in_blocks(algorithm, block, shape, dtype):
    codes = torch.randn(256, 384).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-4, 4, shape)
    tensors = {"weight": codes, "weight_scale": scales.to(dtype)}
    settings = {"producer": {"name": "modelopt"}, "quant_algo": algorithm}
    expected = codes.float() * torch.kron(scales.squeeze(), torch.ones(block))
    assert decoded_from(tensors, settings, [256, 384]).equal(expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_zero_of_0_in_gptqs_first_convention(bits):
    """GPTQModel lowers all the zeros of a word in one subtraction."""
    each, settings = 32 // bits, {"quant_method": "gptq", "bits": bits, "sym": False}
    zeros = torch.tensor([0, 5, 0, 0, 9, 1, 0, 15])
    words = ((zeros - 1).view(-1, each) << bits * torch.arange(each)).sum(1)
    tensors = {
        "qweight": torch.zeros(256 // each, 8, dtype=torch.int32),
        "qzeros": words.int().repeat(2, 1),
        "scales": torch.ones(2, 8),
    }
    assert decoded_from(tensors, settings, [8, 256])[:, 0].tolist() == (-zeros).tolist()


def test_gpt_oss_as_it_is_published(tmp_path, monkeypatch):
    save_case(tmp_path, "gpt_oss", intermediate_size=160)
    stored = load_file(tmp_path / "model.safetensors")
    floats = {name: tensor.clone() for name, tensor in stored.items()}
    for name in [name for name in floats if re.search(r"experts\.\w+_proj$", name)]:
        count, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    model = as_transformers_runs(tmp_path, floats)
    rewrite(tmp_path, stored, {"quant_method": "mxfp4"})
    assert_matches(ThreadRanks(tmp_path), model, lengths=[9])
    sum_over_ranks(monkeypatch)
    assert_matches(ThreadRanks(tmp_path, 3), model, lengths=[9])


@pytest.mark.parametrize(
    ("kind", "name", "own"),
    [
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
    ],
)
def test_the_config_may_be_a_file_of_its_own(tmp_path, kind, name, own):
    save_family(tmp_path, "llama", **SIZES)
    model = quantize(tmp_path, kind)
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / name).write_text(json.dumps(own, indent=2), "utf-16", newline="\r\n")
    assert_matches(ThreadRanks(tmp_path), model, lengths=[9])


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("nvfp4", "weight_global_scale", 0),
        ("modelopt nvfp4", "weight_scale_2", torch.inf),
        ("fp8 by tensor", "weight_scale", torch.inf),
        ("mxfp4", "weight_scale", 255),
    ],
)
def test_a_scale_that_is_not_finite_is_refused(kind, key, value):
    tensors, _ = WRITERS[kind].write(torch.randn(32, 64))
    tensors[key].view(-1)[-1] = value
    with pytest.raises(SetupError, match=r"NaN or infinity in the scales of 'a\.weight'"):
        decoded_from(tensors, WRITERS[kind].config, [32, 64])


@pytest.mark.parametrize(
    "kind", ["fp8 in ragged blocks", "w4a16, asymmetric", "gptq", "awq", "nvfp4"]
)
def test_a_missing_or_misshapen_tensor_is_named(kind):
    tensors, _ = WRITERS[kind].write(torch.randn(96, 128))
    scheme = scheme_for(WRITERS[kind].config)
    for key in tensors.keys() - {"input_scale", "weight_shape", "g_idx"}:
        shorter = tensors[key][:-1] if len(tensors[key]) > 1 else tensors[key].repeat(2, 2)
        for broken in {}, {key: shorter}, {key: tensors[key].float().long()}:
            stored = {k: v for k, v in tensors.items() if k != key} | broken
            weights = QuantizedWeights(
                LoadedWeights({f"a.{k}": v for k, v in stored.items()}), scheme
            )
            with pytest.raises(SetupError, match=r"'a\.\w+'"):
                Floats(torch.float32).read(weights, "a.weight", [96, 128])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": "4"}, "'4'-bit"),
        ({"quant_method": "gptq"}, "not well formed"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        (
            WRITERS["w4a16"].config | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparse-24",
        ),
        ({"bits": 4}, "unknown method"),
    ],
)
def test_a_variant_that_cannot_be_read_is_refused_from_the_config(settings, named):
    with pytest.raises(SetupError, match=named) as raised:
        scheme_for(settings)
    assert str(raised.value).count("is quantized with") == 1


def test_a_size_may_be_written_with_a_point():
    tensors, decoded = WRITERS["w4a16"].write(torch.randn(32, 64))
    settings = json.loads(json.dumps(WRITERS["w4a16"].config), parse_int=float)
    torch.testing.assert_close(decoded_from(tensors, settings, [32, 64]), decoded)


@pytest.mark.parametrize(
    ("family", "settings", "gigabytes"),
    [
        ("gpt_oss", {"quant_method": "mxfp4"}, 65.3),
        ("deepseek_v3", {"quant_method": "fp8", "weight_block_size": [128, 128]}, 694),
        ("llama", {"quant_method": "awq", "bits": 4, "group_size": 128}, 3.9),
        ("llama", WRITERS["w8a8"].config | {"ignore": ["lm_head", "re:.*self_attn.*"]}, 9.15),
    ],
)
def test_the_plan_knows_the_packed_size(family, settings, gigabytes):
    """gpt-oss-120b, DeepSeek-V3 and Llama 2 7B. Block scales are held for each row."""
    config = AutoConfig.for_model(family, quantization_config=settings)
    blueprint = draw_blueprint(config, EngineSettings(model="-", dtype="bfloat16", device="cuda"))
    assert blueprint.footprint(0).weights == pytest.approx(gigabytes * 1e9, rel=0.01)


@pytest.mark.parametrize(
    ("ignored", "in_floats"),
    [
        ("language_model.lm_head", 248320 * 4096),
        ("re:.*linear_attn.in_proj.*", 24 * 12352 * 4096),
        ("re:^mtp.*", (8192 + 14336 + 2048 + 3 * 12288) * 4096),  # keys and values twice
    ],
)
def test_the_plan_counts_what_is_left_in_floats(ignored, in_floats):
    def planned(*ignore):
        settings = WRITERS["w8a8"].config | {"ignore": ignore}
        config = AutoConfig.for_model("qwen3_5", quantization_config=settings)
        blueprint = draw_blueprint(
            config, EngineSettings(model="-", dtype="bfloat16", device="cpu")
        )
        return with_head(blueprint, None, None).footprint(0).weights

    assert planned(ignored) - planned() == pytest.approx(in_floats, rel=0.01)


def test_gpt_oss_names_no_dtype_and_runs_in_bfloat16():
    config = AutoConfig.for_model("gpt_oss", quantization_config={"quant_method": "mxfp4"})
    assert decide(EngineSettings(model="-", device="cpu"), config).dtype == "bfloat16"
