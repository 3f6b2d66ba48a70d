"""Tiny random checkpoints that take images, and transformers' own answers for them."""

import base64
import copy
import io
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, ProcessorMixin

from tests.models import TINY, byte_tokenizer
from tests.worker.families import CASES, perturb

_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
_TEXT = TINY | {"vocab_size": 288}
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "initializer_range": 0.2}
_LAYERS = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}


class Family(NamedTuple):
    model_type: str
    config: dict
    tokens: dict  # by the tokenizer's name for each; the first takes the features
    written: str
    image_processor: tuple  # its folder, the start of its name, and its settings
    processor: tuple  # the same


def _qwen(model_type, text, sections, **vision):
    rope = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": sections}
    rope["partial_rotary_factor"] = sum(sections) / 8
    sizes = {"depth": 3, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 36}
    config = {
        "text_config": _TEXT
        | text
        | {"rope_parameters": rope, "partial_rotary_factor": sum(sections) / 8},
        "vision_config": _TOWER | sizes | {"out_hidden_size": 96} | vision,
    }
    tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    size = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2560}}
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    processors = ("qwen2_vl", "Qwen2VL", size), ("qwen3_vl", "Qwen3VL", {"video_processor": None})
    return Family(model_type, config, tokens, written, *processors)


def _gemma4(text):
    vision = _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 160, "use_clipped_linears": True}
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    tokens |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    size = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    absent = {"video_processor": None, "feature_extractor": None}
    config = {"text_config": _TEXT | text, "vision_config": vision}
    processors = ("gemma4", "Gemma4", size), ("gemma4", "Gemma4", absent)
    return Family("gemma4", config, tokens, "<|image|>", *processors)


def _mistral3(text):
    config = {
        "text_config": _TEXT | text,
        "vision_config": _LAYERS | {"image_size": 48, "head_dim": 16},
    }
    tokens = {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"}
    size = {"size": {"longest_edge": 48}, "patch_size": 4}
    merged = {"patch_size": 4, "spatial_merge_size": 2}
    processors = ("pixtral", "Pixtral", size), ("pixtral", "Pixtral", merged)
    return Family("mistral3", config, tokens, "[IMG]", *processors)


def _smolvlm(model_type, name, **absent):
    config = {
        "text_config": _TEXT,
        "vision_config": _LAYERS | {"image_size": 16},
        "scale_factor": 2,
    }
    tokens = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    tokens |= {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
    size = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processors = (model_type, name, size), (model_type, name, {"image_seq_len": 4} | absent)
    return Family(model_type, config | {"pad_token_id": 0}, tokens, "<image>", *processors)


_DEEP = {"deepstack_visual_indexes": [0, 1]}
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 2.0}
_MINISTRAL_ROPE |= {"original_max_position_embeddings": 1024, "llama_4_scaling_beta": 0.1}
FAMILIES = {
    "qwen3_5": _qwen("qwen3_5", CASES["qwen3_5_text"], [2, 1, 1]),
    "qwen3_5_moe": _qwen("qwen3_5_moe", CASES["qwen3_5_moe_text"], [2, 1, 1]),
    "qwen3_vl": _qwen("qwen3_vl", {"num_hidden_layers": 3}, [4, 2, 2], **_DEEP),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", _EXPERTS, [3, 3, 2], **_DEEP),
    "gemma3": Family(
        "gemma3",
        {
            "text_config": _TEXT | CASES["gemma3"],
            "vision_config": _LAYERS | {"image_size": 32, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "initializer_range": 0.2,
        },
        {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "<start_of_image>",
        ("gemma3", "Gemma3", {"size": {"height": 32, "width": 32}}),
        ("gemma3", "Gemma3", {"image_seq_length": 16}),
    ),
    "gemma4, per-layer inputs": _gemma4(CASES["gemma4"] | {"vocab_size_per_layer_input": 288}),
    "gemma4, bidirectional": _gemma4(CASES["gemma4_text"]),
    "mistral3": _mistral3({"model_type": "mistral"}),
    "mistral3, stock": _mistral3({"model_type": "ministral3", "rope_parameters": _MINISTRAL_ROPE}),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM", video_processor=None),
    "idefics3": _smolvlm("idefics3", "Idefics3"),
}


class Oracle(NamedTuple):
    folder: Path
    model: torch.nn.Module
    processor: ProcessorMixin

    def inputs(self, *chats, **options):
        """Of chats whose image parts hold Pillow's images."""
        render = self.processor.tokenizer.apply_chat_template
        texts = [render(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
        images = [
            [
                part["image"]
                for m in chat
                if isinstance(m["content"], list)
                for part in m["content"]
                if "image" in part
            ]
            for chat in chats
        ]
        options = {"padding": True, "padding_side": "left", "add_special_tokens": False} | options
        return self.processor(text=texts, images=images, return_tensors="pt", **options)

    def answer(self, chat, max_new_tokens=6):
        """The prompt's ids, the greedy tokens and their log-probabilities."""
        inputs = self.inputs(chat)
        output = self.model.generate(
            **inputs,
            max_new_tokens=max_new_tokens,
            return_dict_in_generate=True,
            output_logits=True,
        )
        tokens = output.sequences[0, -len(output.logits) :]
        logprobs = torch.cat(output.logits).log_softmax(1).gather(1, tokens[:, None]).flatten()
        return inputs["input_ids"][0].tolist(), tokens.tolist(), logprobs.tolist()


def save_vision_model(folder, name):
    family, tokenizer = FAMILIES[name], byte_tokenizer()
    tokenizer._set_model_specific_special_tokens(family.tokens)
    tokenizer.add_special_tokens({"additional_special_tokens": [*family.tokens.values()]})
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", family.written)
    torch.manual_seed(0)
    token_id = tokenizer.convert_tokens_to_ids(family.tokens["image_token"])
    config = AutoConfig.for_model(family.model_type, **copy.deepcopy(family.config))
    config.image_token_id = token_id
    model = perturb(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    for name, value in model.state_dict().items():
        if name.endswith("mm_input_projection_weight"):  # it starts as zeros
            value.normal_(0, 0.2)
        elif name.endswith(("input_min", "input_max")):
            value.fill_(2 if name.endswith("max") else -2)
    # Gemma 4 would embed it as padding, were a random model to write it.
    model.generation_config.suppress_tokens = [token_id]
    kind, settings = _named("image_processing_pil", "ImageProcessorPil", *family.image_processor)
    image_processor = kind(**settings)
    for part in (model, tokenizer, image_processor):
        part.save_pretrained(folder)
    if family.model_type == "mistral3":  # its processor imports the module that needs torchvision
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(
                sys.modules, kind.__module__.replace("_pil", ""), sys.modules[kind.__module__]
            )
            import_module("transformers.models.pixtral.processing_pixtral")
    kind, settings = _named("processing", "Processor", *family.processor)
    # Video processors need it too, so there is none.
    with (
        mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"),
        mock.patch.object(import_module(kind.__module__), "num2words", str, create=True),
    ):
        processor = kind(image_processor=image_processor, tokenizer=tokenizer, **settings)
    return Oracle(Path(folder), model, processor)


def _named(module, suffix, folder, name, settings):
    found = import_module(f"transformers.models.{folder}.{module}_{folder}")
    return getattr(found, name + suffix), settings


def picture(seed, width=40, height=24):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_of(*pieces):
    """One user's turn, of texts and Pillow's images."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in pieces
    ]
    return [{"role": "user", "content": parts}]


CHATS = [
    chat_of(picture(0), "What is it?"),
    chat_of("Compare", picture(1, 20, 50), "with", picture(0), picture(2, 3, 3), "in words."),
    chat_of("Compare", picture(3, 20, 50)),
]
