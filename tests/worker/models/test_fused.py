from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from shoal.engine.cache.kinds import FULL, Window
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.kernels.cpu.fused_pass import FusedPass
from shoal.worker.models import draw_blueprint
from shoal.worker.models.families import FAMILIES
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.sharding import Division
from tests.models import TINY
from tests.worker.driver import Driver, assert_matches, expected_logits, ints, random_tokens
from tests.worker.families import CASES, SLIDING, save_case, save_family
from tests.worker.threads import ThreadRanks

ORIGINAL = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
LONGROPE = ORIGINAL | {
    "rope_type": "longrope",
    "factor": 32.0,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
}


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers_at_one_two_and_three_ranks(tmp_path, case):
    model = save_case(tmp_path, case)
    for ranks in (1, 2, 3):
        runner = ThreadRanks(tmp_path, ranks)
        assert runner.blueprint.name == "fused decoder"
        kv_heads = (
            [1] * ranks if "kv_lora_rank" in CASES[case] else [[3], [2, 1], [1, 1, 1]][ranks - 1]
        )
        assert [len(heads.kv) for heads in runner.blueprint.heads] == kv_heads
        is_one_call = ranks == 1 and "latent experts" not in case
        assert isinstance(runner.ranks[0].model._decode, FusedPass) == is_one_call
        assert_matches(runner, model)


def test_every_family_has_a_case():
    assert {case.partition(",")[0] for case in CASES} == FAMILIES


@pytest.mark.parametrize("case", ["llama, biases", "olmo2"])
def test_the_sums_over_ranks_that_gpus_use(tmp_path, monkeypatch, case):
    monkeypatch.setattr(Blueprint, "division", lambda self, rank: Division(rank, self.size, False))
    model = save_case(tmp_path, case)
    runner = ThreadRanks(tmp_path, 4)
    assert runner.ranks[0].model._sublayers[1][1](None).down.widths is None
    assert_matches(runner, model)


def test_a_variant_that_no_sublayer_covers_runs_on_stock_modules(tmp_path):
    model = save_family(tmp_path, "llama", hidden_act="relu")
    runner = ThreadRanks(tmp_path)
    assert runner.blueprint.name != "fused decoder"
    assert_matches(runner, model)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_family(folder, "llama")


def test_up_to_one_rank_per_query_head(llama):
    folder, model = llama
    for ranks in (4, 6):
        assert_matches(ThreadRanks(folder, ranks), model, lengths=[20])
    with pytest.raises(SetupError, match="--tensor-parallel 6 or less"):
        ThreadRanks(folder, 7)


@pytest.mark.parametrize("block_size", [4, 8, 16, 32, 64, 128, 256])
def test_every_block_size(llama, block_size):
    folder, model = llama
    assert_matches(
        ThreadRanks(folder, block_size=block_size, num_blocks=99), model, (block_size + 9, 7)
    )


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        ORIGINAL | {"rope_type": "yarn", "factor": 32.0},
        ORIGINAL
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        LONGROPE,
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_scalings(tmp_path, rope):
    model = save_family(tmp_path, "llama", rope_parameters=dict(rope))
    assert_matches(ThreadRanks(tmp_path), model)


def test_an_unknown_scaling_is_refused_before_any_weight_is_read():
    config = AutoConfig.for_model("llama", **TINY, rope_parameters={"rope_type": "spiral"})
    with pytest.raises(SetupError, match="scaling 'spiral'"):
        draw_blueprint(config, EngineSettings(model="none", dtype="float32", device="cpu"))


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_longrope_never_depends_on_the_batch(tmp_path, family):
    model = save_family(
        tmp_path, family, rope_parameters=dict(LONGROPE), original_max_position_embeddings=64
    )
    assert ThreadRanks(tmp_path).capacity.max_model_len == 64
    long = ThreadRanks(tmp_path, max_model_len=200)
    assert "long frequencies" in long.blueprint.notes[0]
    assert_matches(long, model, lengths=[90])


def test_sliding_layers_get_groups_of_their_own(tmp_path):
    save_family(tmp_path, "qwen2", num_hidden_layers=3, **SLIDING)
    assert ThreadRanks(tmp_path).capacity.groups == (FULL, Window(9), Window(9))


@pytest.mark.parametrize("ranks", [1, 2])
def test_copied_blocks_and_tokens_still_on_the_device(llama, ranks):
    folder, model = llama
    (tokens,) = random_tokens([7], 259)
    runner = ThreadRanks(folder, ranks)
    driver = Driver(runner, [tokens, tokens])
    first = runner.run(replace(driver.plan({0: range(6)}), scored_rows=ints([])))
    assert first.shape == (0, 259)

    plan = driver.plan({1: range(6, 7)}, copies=list(zip(*driver.tables[0], strict=True)))
    logits = runner.run(replace(plan, token_ids=ints([-2])), torch.tensor([0, tokens[6]]))
    torch.testing.assert_close(logits[0], expected_logits(model, [tokens])[0][6], atol=1e-3, rtol=0)
