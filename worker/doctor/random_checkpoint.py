"""Saves a model of any shape with random weights, so that it can be timed with no download."""

import json
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedConfig


def save_random_checkpoint(folder: Path, config: PreTrainedConfig, dtype: torch.dtype) -> None:
    """Each tensor gets a file of its own, so that only one is in memory at a time."""
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config)
    files: dict[str, str] = {}
    for name, parameter in outline.named_parameters():
        files[name] = f"model-{len(files):05}.safetensors"
        save_file({name: _random(name, parameter.shape, dtype)}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}  # transformers needs both
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)


def _random(name: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    if len(shape) < 2:
        return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, dtype=dtype)
    # Rows are overlapping parts of one short run of numbers, which is quick at any size.
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    numbers = torch.randn(sum(shape), generator=generator).mul_(0.02).to(dtype)
    return numbers.as_strided(shape, [1] * len(shape)).contiguous()
