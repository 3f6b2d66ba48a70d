"""Reads the arguments of transformers' `from_pretrained` as an `LLM`'s settings."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.llm.chats import ChatSettings
from shoal.worker.loading import files, hub
from shoal.worker.loading.access import HubAccess
from shoal.worker.loading.config import read_config

# They say how transformers should load or compute, and cannot change an answer here.
PASSED_OVER = frozenset(
    {
        "attn_implementation",
        "_attn_implementation",
        "experts_implementation",
        "use_flash_attention_2",
        "use_kernels",
        "allow_all_kernels",
        "kernel_config",
        "kernels_mode",
        "fusion_config",
        "use_cache",
        "low_cpu_mem_usage",
        "_fast_init",
        "disable_mmap",
        "offload_folder",
        "offload_buffers",
        "offload_state_dict",
        "use_safetensors",
        "weights_only",
        "ignore_mismatched_sizes",
        "force_download",
        "resume_download",
        "tqdm_class",
    }
)

_OWN_QUANTIZATION = "Shoal has its own kernels; use quantization='int8', 'int4' or 'fp8'"
_OWN_FILES = "Shoal reads a checkpoint's usual files; save the model with save_pretrained()"
_OWN_RANKS = "Shoal starts its own ranks; use tensor_parallel=N in one process"
REFUSED: Mapping[str, str] = {
    "quantization_config": _OWN_QUANTIZATION,
    "load_in_8bit": _OWN_QUANTIZATION,
    "load_in_4bit": _OWN_QUANTIZATION,
    "variant": _OWN_FILES,
    "gguf_file": _OWN_FILES,
    "state_dict": _OWN_FILES,
    "key_mapping": _OWN_FILES,
    "from_tf": _OWN_FILES,
    "from_flax": _OWN_FILES,
    "adapter_kwargs": _OWN_FILES,
    "adapter_name": _OWN_FILES,
    "tp_plan": _OWN_RANKS,
    "device_mesh": _OWN_RANKS,
    "distributed_config": _OWN_RANKS,
    "max_memory": "use memory_fraction or kv_memory",
    "code_revision": "a checkpoint's code comes from the same revision as its weights",
    "proxies": "set HTTPS_PROXY",
    "mirror": "set HF_ENDPOINT",
    "output_loading_info": "a weight that is missing or left over is an error",
}

_SETTINGS = (*EngineSettings.model_fields, *ChatSettings.model_fields)  # `LLM`'s own keywords
_OLDER_NAMES = {"torch_dtype": "dtype", "use_auth_token": "token", "tp_size": "tensor_parallel"}
_ANY_DEVICE = ("auto", "balanced", "balanced_low_0", "sequential")
_BOOKKEEPING = ("transformers_version", "dtype")


def read_arguments(given: Mapping[str, Any]) -> tuple[dict[str, Any], HubAccess]:
    """Those that still have a say, under today's names, and how to reach the Hub."""
    values = {name: value for name, value in given.items() if name not in PASSED_OVER}
    if values.get("tp_plan") == "auto" and os.environ.get("WORLD_SIZE", "1") == "1":
        del values["tp_plan"]  # with no torchrun there is one process, which gets all of it
    for name in REFUSED:
        if (value := values.pop(name, None)) is not None and value is not False:
            raise SetupError(f"{name} is not supported: {REFUSED[name]}")
    for older, name in _OLDER_NAMES.items():
        if (value := values.pop(older, None)) is not None and values.get(name) is None:
            values[name] = value
    if isinstance(dtype := values.get("dtype"), str):
        values["dtype"] = getattr(torch, dtype, dtype)  # "half" is torch.float16
    if (device_map := values.pop("device_map", None)) is not None:
        values["device"] = values.get("device") or _device_of(device_map)
    access = HubAccess(
        values.pop("token", None),
        os.path.expanduser(folder) if (folder := values.pop("cache_dir", None)) else None,
        bool(values.pop("local_files_only", False)),
    )
    return values, access


def engine_arguments(model: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`LLM`'s keywords. As in transformers, what no one else takes overrides the config."""
    rest = dict(arguments)
    settings = {name: rest.pop(name, None) for name in _SETTINGS}
    settings = {name: value for name, value in settings.items() if value is not None}
    revision, trust = settings.get("revision"), bool(settings.get("trust_remote_code"))
    if subfolder := rest.pop("subfolder", None):
        model = str(hub.fetch_subfolder(model, revision, subfolder))
    config = rest.pop("config", None)
    if rest or config is not None:
        folder = hub.fetch(model, revision, weights=False, remote_code=trust)
        own = read_config(folder, trust)
        _check_names(rest, own, files.read_json(folder / files.CONFIG))
        if isinstance(config, str | os.PathLike):
            source = Path(config).parent if Path(config).is_file() else config
            folder = hub.fetch(str(source), weights=False, tokenizer=False, remote_code=trust)
            config = read_config(folder, trust)
        changed = {} if config is None else _changes(own, config)
        if overrides := changed | rest | dict(settings.get("hf_overrides", {})):
            settings["hf_overrides"] = overrides
    return settings | {"model": model}


def _device_of(device_map: Any) -> str:
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    names = {f"cuda:{place}" if isinstance(place, int) else str(place) for place in places}
    devices = {"auto" if name in _ANY_DEVICE else name.removesuffix(":0") for name in names}
    if len(devices) != 1 or not devices <= {"auto", "cpu", "cuda"}:
        raise SetupError(
            f"device_map: Shoal cannot place a model on {', '.join(sorted(names)) or 'nothing'}; "
            "give auto, cpu or cuda, choose GPUs with CUDA_VISIBLE_DEVICES, and divide the model "
            "with tensor_parallel"
        )
    return devices.pop()


def _check_names(
    overrides: Mapping[str, Any], config: PreTrainedConfig, saved: Mapping[str, Any]
) -> None:
    for name in overrides:
        if not (name in saved or hasattr(config, name) or hasattr(config.get_text_config(), name)):
            known = [*_SETTINGS, *config.to_dict()]
            close = difflib.get_close_matches(name[:64], known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise SetupError(f"{name[:64]!r} is neither a setting nor in the model's config{hint}")


def _changes(own: PreTrainedConfig, given: Any) -> dict[str, Any]:
    if getattr(given, "model_type", None) != own.model_type:
        raise SetupError(f"config: give a config of the checkpoint's type, {own.model_type}")
    saved = own.to_dict()
    return {
        name: value
        for name, value in given.to_dict().items()
        if value != saved.get(name) and name not in _BOOKKEEPING and not name.startswith("_")
    }
