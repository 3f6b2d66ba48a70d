"""Tiny models with draft heads that are often right, and oracles for the heads' logits.

The models' layers are weak, so the next token mostly follows from the last one's embedding. The
heads are built to pass that embedding on, and their other weights are random.
"""

import json
import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from shoal.engine.decoding.drafting import head as head_drafter
from shoal.engine.decoding.drafting.acceptance import Acceptance
from shoal.engine.decoding.drafting.copying import CopyDrafter
from shoal.engine.decoding.drafting.head_passes import HeadPasses
from shoal.engine.decoding.drafting.prices import DraftPrices
from tests.models import TINY
from tests.worker.families import CASES, save_case
from tests.worker.loading.edits import edit_config, edit_weights

HIDDEN, VOCABULARY, EPS = TINY["hidden_size"], TINY["vocab_size"], 1e-6


def _weaken(tensors):
    for name, x in tensors.items():
        if any(part in name for part in ("o_proj", "down_proj", "out_proj")):
            x *= 0.001 if "down" in name else 0.003


def _load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa")
    # Beside the simulated GPUs, transformers leaves the frequencies unset when it loads.
    rotary = model.model.rotary_emb
    rotary.inv_freq.copy_(type(rotary)(model.config).inv_freq)
    return model


def _passing_embeddings():
    return torch.eye(HIDDEN, 2 * HIDDEN) * 0.2 + 0.002 * torch.randn(HIDDEN, 2 * HIDDEN)


def _norm_weight(width=HIDDEN, centre=1.0):
    return centre + 0.05 * torch.randn(width)


def _rms(x, weight):
    return F.rms_norm(x, weight.shape, weight, EPS)


def save_with_last_layer_as_head(folder, case):
    """GLM's and DeepSeek's layout. Returns an oracle, which is what `use_mtp` runs."""
    count = (TINY | CASES[case])["num_hidden_layers"]
    save_case(folder, case, num_hidden_layers=count + 1)

    def add_head(tensors):
        _weaken(tensors)
        own = {f"{name}.weight": _norm_weight() for name in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj.weight"] = _passing_embeddings()
        tensors |= {f"model.layers.{count}.{name}": x for name, x in own.items()}

    edit_weights(folder, add_head)
    kinds = json.loads((folder / "config.json").read_text()).get("mlp_layer_types")
    edit_config(folder, num_hidden_layers=count, **{"mlp_layer_types": kinds[:-1]} if kinds else {})
    model = _load(folder)
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{count}.*"]
    if kinds:  # GLM-4.7-Flash's config says nothing of its head
        model.config.update({"num_mtp_layers": 1, "mtp_mlp_layer_types": kinds[-1:]})
    head = MtpModel.from_pretrained(model).eval()

    def layer(token_ids, states):
        positions = torch.arange(1, len(token_ids) + 1)[None]
        out = head.forward_layer(0, states[None], positions, None, input_ids=token_ids[None])[0]
        return model.lm_head(out), out

    return partial(_drafted, lambda ids: model.model(ids[None]).last_hidden_state[0], layer)


def save_with_qwen_head(folder, case):
    """transformers has no such head, so the oracle takes only its layer from there."""
    types = CASES[case]["layer_types"]
    longer = {"num_hidden_layers": len(types) + 1, "layer_types": [*types, "full_attention"]}
    save_case(folder, case, **longer)
    edit_weights(folder, _weaken)
    model = _load(folder)
    block = model.model.layers.pop(-1)
    names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    own = {name: _norm_weight(centre=0) for name in names} | {"fc": _passing_embeddings()}

    def move_last_layer(tensors):
        for name in list(tensors):
            if rest := name.partition(f".layers.{len(types)}.")[2]:
                tensors[f"mtp.layers.0.{rest}"] = tensors.pop(name)
        tensors |= {f"mtp.{name}.weight": x for name, x in own.items()}

    edit_weights(folder, move_last_layer)
    edit_config(folder, num_hidden_layers=len(types), layer_types=types)

    def layer(token_ids, states):
        embedded = _rms(model.model.embed_tokens(token_ids), 1 + own[names[0]])
        x = (torch.cat([embedded, _rms(states, 1 + own[names[1]])], 1) @ own["fc"].T)[None]
        positions = torch.arange(len(token_ids))[None]
        by_axis = positions if case == "qwen3_next" else positions.expand(3, 1, -1)
        out = _rms(block(x, model.model.rotary_emb(x, by_axis))[0], 1 + own["norm"])
        return model.lm_head(out), out

    return partial(_drafted, lambda ids: model.model(ids[None]).last_hidden_state[0], layer)


def save_with_eagle3(folder, case, layout="specforge", **flags):
    """The model in `folder`, and the head in its `head`. Returns an oracle."""
    save_case(folder, case, num_hidden_layers=6, tie_word_embeddings=False)
    edit_weights(folder, _weaken)
    model = _load(folder)
    kept = torch.randperm(VOCABULARY)[:240].sort().values
    tensors = _eagle3_layer("midlayer" if layout == "specforge" else "layers.0") | {
        "fc.weight": 0.02 * torch.randn(HIDDEN, 3 * HIDDEN),
        "norm.weight": _norm_weight(),
        "lm_head.weight": model.lm_head.weight.detach()[kept],
        "d2t": kept - torch.arange(len(kept)),
        "t2d": torch.isin(torch.arange(VOCABULARY), kept),
    }
    if flags.get("norm_before_fc"):
        tensors["input_norm.weight"] = _norm_weight(3 * HIDDEN) / 5
    if flags.get("fc_norm"):
        tensors |= {f"fc_norm.{index}.weight": _norm_weight() / 5 for index in range(3)}
    if layout == "speculators":
        noise = 0.01 * torch.randn(VOCABULARY, HIDDEN) * flags.get("embed_requires_grad", False)
        tensors["embed_tokens.weight"] = model.model.embed_tokens.weight.detach() + noise
    layer = TINY | {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 6}
    layer |= {"rms_norm_eps": EPS, "rope_theta": 777.0, "max_position_embeddings": 8}
    config = {"draft_vocab_size": len(kept)} | flags
    if layout == "specforge":
        config |= layer | {"architectures": ["LlamaForCausalLMEagle3"]}
    else:
        config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    (folder / "head").mkdir()
    (folder / "head" / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "head" / "model.safetensors")
    return _eagle3_oracle(model, folder / "head", flags)


def _eagle3_layer(name):
    """A token attends mostly to itself, and so takes in its own embedding."""

    def of_embedding(gain):
        return gain * torch.eye(HIDDEN, 2 * HIDDEN) + 0.004 * torch.randn(HIDDEN, 2 * HIDDEN)

    width = TINY["intermediate_size"]
    layer = {
        "self_attn.q_proj": of_embedding(2),
        "self_attn.k_proj": of_embedding(1.5),
        "self_attn.v_proj": of_embedding(1),
        "self_attn.o_proj": 8 * torch.eye(HIDDEN),
        "mlp.gate_proj": 0.05 * torch.randn(width, HIDDEN),
        "mlp.up_proj": 0.05 * torch.randn(width, HIDDEN),
        "mlp.down_proj": 0.05 * torch.randn(HIDDEN, width),
        "input_layernorm": _norm_weight(),
        "hidden_norm": _norm_weight(),
        "post_attention_layernorm": _norm_weight(),
    }
    return {f"{name}.{part}.weight": x for part, x in layer.items()}


def _eagle3_oracle(model, folder, flags):
    weights = {"embed_tokens": model.model.embed_tokens.weight}
    for name, x in load_file(folder / "model.safetensors").items():
        weights[name.removesuffix(".weight").replace("fc_norm.", "fc_norm").split(".")[-1]] = x
    leaving = flags.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids", (1, 2, 2))
    entering = flags.get("eagle_aux_hidden_state_layer_ids") or [index + 1 for index in leaving]

    def project(name, x):
        return x @ weights[name].T

    def fused(token_ids):
        every = model(token_ids[None], output_hidden_states=True).hidden_states
        parts = [every[index][0] for index in entering]
        if flags.get("fc_norm"):
            parts = [_rms(x, weights[f"fc_norm{index}"]) for index, x in enumerate(parts)]
        x = torch.cat(parts, 1)
        return project("fc", _rms(x, weights["input_norm"]) if flags.get("norm_before_fc") else x)

    def turned(x):
        angles = torch.arange(x.shape[1])[:, None] * 777.0 ** -(torch.arange(8) / 8)
        pairs = torch.complex(*x.chunk(2, 2)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], 2)

    def layer(token_ids, states):
        normed = _rms(states, weights["hidden_norm"])
        embedded = _rms(weights["embed_tokens"][token_ids], weights["input_layernorm"])
        both = torch.cat([embedded, normed], 1)
        q, k, v = (project(f"{s}_proj", both).unflatten(1, (6, 16)).transpose(0, 1) for s in "qkv")
        attended = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x = normed if flags.get("norm_before_residual") else states
        x = x + project("o_proj", attended.transpose(0, 1).flatten(1))
        inner = _rms(x, weights["post_attention_layernorm"])
        x = x + project(
            "down_proj", F.silu(project("gate_proj", inner)) * project("up_proj", inner)
        )
        out = _rms(x, weights["norm"])
        logits = torch.full((len(x), VOCABULARY), -torch.inf)
        logits[:, weights["t2d"]] = project("lm_head", out)
        return logits, out if flags.get("norm_output") else x

    return partial(_drafted, fused, layer)


@torch.no_grad()
def _drafted(model_states, layer, context, guesses):
    """The logits from which each guess after this context is drawn, with nothing cached."""
    states, rows = model_states(torch.tensor(context[:-1])), []
    for depth in range(len(guesses)):
        logits, out = layer(torch.tensor(context[1:] + guesses[:depth]), states)
        rows.append(logits[-1])
        states = torch.cat([states, out[-1:]])
    return torch.stack(rows)


@contextmanager
def always_drafting(depth=3):
    """The head drafts whenever a step has room, whatever the clock says. With no `depth`, its
    record decides. Yields a list that gets each draft's context, guesses and logits."""
    drafts, propose, draft = [], HeadPasses.propose, HeadPasses._draft

    def watched_draft(self, starts, proposals):
        run, logits = self._runner.draft_with_head, []

        def keeping(*arguments):
            scores = run(*arguments)
            logits.append(scores.clone())
            return scores

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._runner, "draft_with_head", keeping)
            drawn = draft(self, starts, proposals)
        for row, start in enumerate(starts):
            self.seen[start.number] = [each[row] for each in logits[: start.num_guesses]]
        return drawn

    def watched_propose(self, proposals):
        self.seen = {}
        answers = propose(self, proposals)
        for number, rows in self.seen.items():
            drafts.append((proposals[number].sequence.token_ids[:], answers[number], rows))
        return answers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DraftPrices, "has_baseline", lambda *_: True)
        patch.setattr(DraftPrices, "slowdown", lambda *_: 1.0)
        if depth is not None:
            patch.setattr(head_drafter, "_RETRY_STEPS", math.inf)
            patch.setattr(Acceptance, "chances", lambda self, run, most: [0.9] * min(most, depth))
        patch.setattr(CopyDrafter, "chances", lambda *_: [])
        patch.setattr(HeadPasses, "_draft", watched_draft)
        patch.setattr(HeadPasses, "propose", watched_propose)
        yield drafts


def assert_drafts_match(drafts, oracle, most=10):
    assert drafts
    for context, guesses, rows in drafts[:: -(-len(drafts) // most)]:
        actual = torch.stack(rows).cpu()
        torch.testing.assert_close(actual, oracle(context, guesses), rtol=0, atol=2e-3)
