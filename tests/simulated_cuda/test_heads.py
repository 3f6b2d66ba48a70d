"""A draft head on GPUs: the same answers, and one wait for a draft of any length."""

import pytest

from shoal.engine.decoding.drafting.head_passes import HeadPasses
from tests.simulated_cuda.device.gpu import GPUS, Wait
from tests.simulated_cuda.engines import OVERLAPPED, assert_decodes_within, checks_of, serve
from tests.worker.driver import random_tokens
from tests.worker.heads import (
    always_drafting,
    assert_drafts_match,
    save_with_eagle3,
    save_with_last_layer_as_head,
)

PROMPTS = random_tokens([11, 3], 259)


def tokens(llm, **options):
    options = {"max_new_tokens": 9, "ignore_eos": True, "progress_bar": False} | options
    return [result.token_ids for result in llm.generate_batch(PROMPTS, **options)]


@pytest.mark.parametrize(("head", "gpus"), [("deepseek_v3", [0, 1]), ("eagle3", [0])])
def test_a_head_drafts_on_the_device(tmp_path, monkeypatch, head, gpus):
    if head == "eagle3":
        oracle, named = save_with_eagle3(tmp_path, "llama", fc_norm=True), str(tmp_path / "head")
    else:
        oracle, named = save_with_last_layer_as_head(tmp_path, head), "mtp"
    waits, propose = [], HeadPasses.propose

    def counted(*arguments):
        start, drafts = len(GPUS[0].log), propose(*arguments)
        waits.append(sum(isinstance(entry, Wait) for entry in GPUS[0].log[start:]))
        return drafts

    monkeypatch.setattr(HeadPasses, "propose", counted)
    sampling = {"do_sample": True, "temperature": 0.1, "top_p": 0.9, "seed": 1}
    with serve(tmp_path, gpus, draft_head=named, num_blocks=512) as llm:
        assert checks_of(llm) == {"CUDA graphs": None, "CUDA graphs of the draft head": None}
        with always_drafting() as drafts:
            drafted = tokens(llm), tokens(llm, **sampling)
        assert llm.stats().accepted_tokens > 4
        with always_drafting(depth=0):  # the steps overlap, and the head's KV is still written
            assert (tokens(llm), tokens(llm, **sampling)) == drafted
            assert_decodes_within(llm, OVERLAPPED._replace(launches=60))
        with always_drafting() as later:  # from the prefix cache, once the governor has rested
            prompt = PROMPTS[0] + drafted[0][0]
            llm.submit(prompt, max_new_tokens=40, ignore_eos=True).result(120)
    assert set(waits) == {1}
    assert max(len(guesses) for _, guesses, _ in drafts) == 3
    assert_drafts_match(drafts, oracle)
    assert_drafts_match(later, oracle, most=2)


def test_a_checkpoint_s_head_stays_unloaded_where_drafts_would_change_the_rounding(tmp_path):
    save_with_last_layer_as_head(tmp_path, "glm4_moe")
    with serve(tmp_path) as llm:
        assert llm._engine.running.ranks.head is None
