"""A model whose layers are divided into stages answers as one rank does, bit for bit."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from shoal.engine.errors import SetupError, Unavailable
from shoal.engine.inputs import Inputs, block_hashes
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.forecast import forecast
from shoal.worker.ranks.group import RankGroup
from shoal.worker.ranks.spec import Placement, RankSpec
from shoal.worker.ranks.stage_links import StageLinks
from tests.pooled_models import TEXTS, save_embedder
from tests.vision_models import CHATS, save_vision_model
from tests.worker.driver import random_tokens
from tests.worker.families import save_family
from tests.worker.loading.edits import edit_config
from tests.worker.lora import save_adapter
from tests.worker.pipelines import SMALL, divided, save_deep

PROMPTS = random_tokens([65, 7, 30, 12], 259)
OPTIONS = {"max_new_tokens": 6, "ignore_eos": True, "logprobs": 1, "progress_bar": False}


def answers(llm, prompts=PROMPTS, **options):
    results = llm.generate_batch(prompts, temperature=1, seed=1, **OPTIONS | options)
    return [(each.logprobs, each.prompt_logprobs) for each in results]


def pages_of(llm, prompt):
    desk = llm._engine.running.loop.pages
    _, names = desk.offer(block_hashes(Inputs(prompt), SMALL["block_size"]), 0)
    return desk.key, [page for chunk in desk.export(names) for page in chunk]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_deep(folder, "llama", 3)


@pytest.mark.parametrize(
    ("case", "layout", "settings"),
    [
        ("llama", (3, 1), {"quantization": "int4", "dtype": "bfloat16"}),
        ("olmo2", (2, 2, 1), {}),  # every rank on a node of its own
        ("gemma3_text", (3, 1), {"kv_cache_dtype": "int8"}),
        ("gemma4", (2, 1), {}),
        ("gpt_oss", (2, 1), {"dtype": "bfloat16"}),
        ("deepseek_v3", (2, 1), {"kv_cache_dtype": "fp8"}),
        ("qwen3_next", (2, 2, 2), {}),  # a node for each stage
        ("nemotron_h", (2, 1), {}),
        ("lfm2_moe", (2, 1), {}),
    ],
)
def test_answers_and_pages_are_those_of_one_rank(tmp_path, case, layout, settings):
    save_deep(tmp_path, case, layout[0])
    with divided(tmp_path, **settings) as one, divided(tmp_path, *layout, **settings) as staged:
        assert answers(staged) == answers(one)
        assert staged.system_fingerprint == one.system_fingerprint
        key, pages = pages_of(staged, PROMPTS[0])
        assert pages
        assert (key, pages) == pages_of(one, PROMPTS[0])
        assert answers(staged, prompt_logprobs=0) == answers(one, prompt_logprobs=0)


def test_uneven_stages_overlap_their_steps_and_take_adapters(llama, tmp_path, monkeypatch):
    folder, model = llama
    save_adapter(tmp_path / "all", model)
    save_adapter(tmp_path / "late", model, target_modules=["q_proj"], layers_to_transform=[5])
    adapters = {name: str(tmp_path / name) for name in ("all", "late")}
    names = ["all", None, "late", "all"]
    items = [{"prompt": p, "adapter": name} for p, name in zip(PROMPTS, names, strict=True)]
    with divided(folder, adapters=adapters) as one:
        expected, plain = answers(one, items), answers(one)
    assert [a == b for a, b in zip(expected, plain, strict=True)] == [not n for n in names]
    in_flight, finish = [], RankGroup.finish

    def counting(group, number):
        in_flight.append(group.leader.steps.num_launched - number + 1)
        return finish(group, number)

    monkeypatch.setattr(RankGroup, "finish", counting)
    with divided(folder, 2, 2, pipeline_layers=[1, 5], adapters=adapters) as staged:
        assert answers(staged, items) == expected
        ranks = staged._engine.running.ranks.ranks
        assert [(rank.stage, rank.layers) for rank in ranks] == [(0, 1), (0, 1), (1, 5), (1, 5)]
    assert max(in_flight) > 1


def test_new_weights_and_sleep_reach_every_stage(llama, tmp_path):
    folder, model = llama
    name = "model.layers.5.mlp.down_proj.weight"
    changed = [(name, 2 * model.get_parameter(name).detach())]
    with divided(folder) as one, divided(folder, 3) as staged:
        before = answers(one)
        abandoned = staged.submit(PROMPTS[0], max_new_tokens=60, ignore_eos=True)
        next(iter(abandoned))
        abandoned.cancel()
        for llm in one, staged:
            llm.update_weights(changed)
        assert before != answers(one) == answers(staged)
        staged.sleep()
        staged.wake()
        assert answers(staged) == answers(one)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images(tmp_path, family):
    """Qwen's deeper features are added in both stages, and Gemma's image takes a whole step."""
    save_vision_model(tmp_path, family)
    sizes = {"max_model_len": 512}
    with divided(tmp_path, **sizes) as one:
        expected = answers(one, CHATS)
        layers = [1, one.config.get_text_config().num_hidden_layers - 1]
    with divided(tmp_path, 2, pipeline_layers=layers, **sizes) as staged:
        assert answers(staged, CHATS) == expected
        assert staged.stats().encoded_images


def test_an_embedder_that_is_pooled_by_its_last_token(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Pooling

    save_embedder(tmp_path, "qwen3", Pooling(96, "lasttoken"))
    with divided(tmp_path) as one, divided(tmp_path, 2) as staged:
        assert torch.equal(*(torch.as_tensor(llm.embed(TEXTS)) for llm in (one, staged)))


def test_ranks_of_a_later_stage_are_named_by_their_number_in_the_replica():
    settings = EngineSettings(model="any", tensor_parallel=2, pipeline_parallel=2)
    specs = [RankSpec(settings=settings, rank=r, placements=(Placement(),) * 4) for r in range(4)]
    links = [StageLinks(spec, torch.device("cpu"), 60) for spec in specs]
    offers = [each.offer() for each in links]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda each: each.meet(offers, lambda: None), links))
    for each in links[:3]:
        each.close()
    with closing(links[3]), pytest.raises(Unavailable, match="rank 2 is gone"):
        links[3].group.receive_message()


def test_a_lost_stage_ends_the_engine_and_is_named(llama):
    with LLM(llama[0], pipeline_parallel=2, **SMALL | {"max_model_len": 2048}) as llm:
        pid = llm._engine.running.ranks.ranks[1].pid
        assert answers(llm)
        os.kill(pid, signal.SIGSTOP)
        handle = llm.submit(PROMPTS[1], max_new_tokens=8)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(Unavailable, match="rank 1"):
            handle.result(60)


def test_a_tensor_that_no_stage_reads_is_found(tmp_path):
    save_deep(tmp_path, "llama")
    edit_config(tmp_path, num_hidden_layers=3)
    with pytest.raises(SetupError, match=r"no place for 'model\.layers\.3"), divided(tmp_path, 2):
        pass


def plan(folder, **settings):
    return forecast(EngineSettings(model=str(folder), **settings), 1 << 34)


@pytest.mark.parametrize("case", ["llama", "gemma3_text"])
def test_stages_hold_the_weights_and_the_kv_once_between_them(tmp_path, case):
    save_deep(tmp_path, case, 4)
    whole, parts = (plan(tmp_path, pipeline_parallel=n).footprints for n in (1, 4))
    assert sum(part.per_slot for part in parts) == whole[0].per_slot
    assert sum(part.weights for part in parts) == pytest.approx(whole[0].weights, rel=0.01)


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("llama", {"pipeline_parallel": 5}, "4 layers do not make 5 stages"),
        ("llama", {"pipeline_layers": "1,2"}, "add up to 3; .* has 4 layers"),
        ("llama", {"pipeline_parallel": 1, "pipeline_layers": [2, 2]}, "one for each stage"),
        ("llama", {"draft_head": "mtp"}, "with pipeline_parallel"),
        ("lfm2", {"pipeline_layers": [1, 5]}, "layers 0 to 0 has no layer with attention"),
        ("gemma4", {"pipeline_layers": [5, 3]}, "reads the KV of an earlier layer"),
        ("gpt_neox", {}, "pipeline_parallel needs a fused decoder"),
        ("t5", {}, "runs as encoder-decoder"),
    ],
)
def test_what_cannot_be_divided_is_refused_by_name(tmp_path, case, settings, message):
    (save_family if case in ("gpt_neox", "t5") else save_deep)(tmp_path, case)
    with pytest.raises(SetupError, match=message):
        plan(tmp_path, **{"pipeline_parallel": 2} | settings)
