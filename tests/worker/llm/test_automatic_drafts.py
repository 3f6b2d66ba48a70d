"""`speculation: auto` changes nothing that a caller of `generate` sees."""

from itertools import count

import pytest
import torch

from shoal.engine.decoding.drafting.governor import Governor
from shoal.worker import LLM, startup
from tests.worker.families import save_family
from tests.worker.formats.writers import quantize

# With so few tokens to choose from, a reply soon copies itself.
LOOPING = {"suppress_tokens": [*range(7), *range(9, 259)], "max_new_tokens": 40}
PROMPT = torch.tensor([[7, 8, 8, 7, 8, 8, 7]])


class Recorder(list):
    def put(self, token_ids):
        self.append(token_ids.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize(
    ("family", "kind", "drafts"),
    [("llama", None, True), ("llama", "fp8 in ragged blocks", True), ("t5", None, False)],
)
def test_a_streamer_gets_the_same_tokens_one_at_a_time(tmp_path, monkeypatch, family, kind, drafts):
    """An encoder-decoder's rounding may depend on the step, so it drafts only when asked."""
    monkeypatch.setattr(startup, "Governor", lambda *given: Governor(*given, count().__next__))
    model, ours, theirs = save_family(tmp_path, family), Recorder(), Recorder()
    model = quantize(tmp_path, kind) if kind else model
    with LLM(tmp_path, threads=1, num_blocks=64) as llm:
        output = llm.generate(PROMPT, streamer=ours, **LOOPING)
        assert bool(llm.stats().accepted_tokens) == drafts
    assert output.tolist() == model.generate(PROMPT, streamer=theirs, **LOOPING).tolist()
    assert ours == theirs
