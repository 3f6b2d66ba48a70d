"""Compares `LLM.generate` with transformers' own."""

import torch
from transformers import LogitsProcessor

TENSORS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def assert_close(ours, theirs, name=""):
    if isinstance(theirs, tuple):
        assert len(ours) == len(theirs), name
        for our_part, their_part in zip(ours, theirs, strict=True):
            assert_close(our_part, their_part, name)
    elif theirs.is_floating_point():
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3, msg=lambda m: f"{name}: {m}")
    else:
        assert (ours.tolist(), ours.dtype) == (theirs.tolist(), theirs.dtype), name


def assert_same_output(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        return assert_close(ours, theirs)
    names = [name for name in theirs if name not in ("cache", "past_key_values")]
    assert list(ours) == names
    for name in names:
        assert_close(ours[name], theirs[name], name)


def assert_same_distributions(llm, model, monkeypatch, inputs, **options):
    ours = llm.generate(**inputs, **options, **TENSORS, do_sample=True, seed=0)
    generated = ours.sequences[:, inputs["input_ids"].shape[1] :]
    with monkeypatch.context() as patch:
        # transformers takes the tokens that we drew, so that later steps can be compared too.
        steps = iter(generated.T)
        patch.setattr(torch, "multinomial", lambda *_, **__: next(steps)[:, None])
        theirs = model.generate(**inputs, **options, **TENSORS, do_sample=True)
    assert_same_output(ours, theirs)
    assert ours.scores[0].gather(1, generated[:, :1]).isfinite().all()


class Spy(LogitsProcessor):
    """Records its arguments, and changes the scores in a way that depends on the row."""

    def __init__(self):
        self.calls = []

    def __call__(self, input_ids, scores):
        self.calls.append((input_ids.clone(), scores.clone()))
        scores[0, 40:60] += 2
        return scores
