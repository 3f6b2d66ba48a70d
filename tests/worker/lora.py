"""Adapters that PEFT makes and saves, in which every factor matters."""

import copy
import json
import warnings
from contextlib import contextmanager

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.worker.driver import random_tokens

_TOWERS = ("vision", "visual", "projector", "connector")
PROMPTS = random_tokens((19, 3, 11, 6), 259)


def everything(model):
    """The targets that reach each matrix of the text decoder that Shoal adapts."""
    modules, parameters = [], []
    for name, module in model.named_modules():
        # PEFT refuses Nemotron's, which transformers' fast path does not call.
        if any(tower in name for tower in _TOWERS) or name.endswith("mixer.out_proj"):
            continue
        if isinstance(module, nn.Embedding):
            modules += [name] * (
                module.num_embeddings == model.get_output_embeddings().out_features
            )
        elif type(module) in (nn.Linear, Conv1D):
            modules.append(name)
        elif name.endswith(("experts", "gate", "router")):
            own = module.named_parameters(recurse=False)
            parameters += [f"{name}.{key}" for key, x in own if x.dim() > 1 and "bias" not in key]
    return {"target_modules": modules, "target_parameters": parameters or None}


@torch.no_grad()
def save_adapter(folder, model, seed=0, size=0.05, **config):
    """Returns PEFT's model, on a copy of `model`. Unless told, it targets everything."""
    torch.manual_seed(seed)
    targets = {} if {"target_modules", "target_parameters"} & config.keys() else everything(model)
    with warnings.catch_warnings(action="ignore"):
        lora = peft.LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM"} | targets | config)
        adapted = peft.get_peft_model(copy.deepcopy(model), lora).eval()
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, size)
        tables = any("embed" in key or "lm_head" in key for key in adapted.targeted_module_names)
        adapted.save_pretrained(folder, save_embedding_layers=tables)
    return adapted


@contextmanager
def edited(folder):
    """Yields an adapter's config and tensors, and saves them again."""
    paths = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config = json.loads(paths[0].read_text())
    tensors = {name: value.clone() for name, value in load_file(paths[1]).items()}
    yield config, tensors
    paths[0].write_text(json.dumps(config))
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, paths[1])


def answers(llm, names, prompts=PROMPTS, **options):
    """Tokens and log-probabilities of prompts that run side by side, each with its adapter."""
    items = [{"prompt": p, "adapter": name} for p, name in zip(prompts, names, strict=False)]
    options = {"max_new_tokens": 5, "ignore_eos": True, "logprobs": 0} | options
    results = llm.generate_batch(items, progress_bar=False, **options)
    return [(each.token_ids, [entry.logprob for entry in each.logprobs]) for each in results]


@torch.no_grad()
def logprobs_of(model, prompt, tokens):
    logits = model(input_ids=torch.tensor([prompt + tokens]), use_cache=False).logits[0].float()
    return logits[len(prompt) - 1 : -1].log_softmax(1)[range(len(tokens)), tokens].tolist()


def assert_like_peft(llm, models, tolerance=2e-4, prompts=PROMPTS, **options):
    """`models` has the oracle for each adapter's name, and under None the base model."""
    got = answers(llm, models, prompts, **options)
    for prompt, (name, model), (tokens, logprobs) in zip(
        prompts, models.items(), got, strict=False
    ):
        assert logprobs == pytest.approx(logprobs_of(model, prompt, tokens), abs=tolerance), name
        unadapted = pytest.approx(logprobs_of(models[None], prompt, tokens), abs=2 * tolerance)
        assert name is None or logprobs != unadapted, f"{name} changes too little to be checked"
    return got
