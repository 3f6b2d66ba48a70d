"""Quantized checkpoints as their makers publish them. Each method has a file."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.worker.formats.published.awq import Awq
from shoal.worker.formats.published.compressed_tensors import CompressedTensors
from shoal.worker.formats.published.fp8 import Fp8
from shoal.worker.formats.published.gptq import Gptq
from shoal.worker.formats.published.modelopt import ModelOpt
from shoal.worker.formats.published.mxfp4 import GptOssMxfp4
from shoal.worker.formats.published.scheme import Scheme, unreadable
from shoal.worker.loading.config import quantization_of


def _auto_round(settings: Mapping[str, Any], dtype: torch.dtype) -> Scheme:
    """It writes one of the others' layouts."""
    layouts = {"auto_gptq": "gptq", "gptqmodel": "gptq_v2", "auto_round": "gptq_v2", "auto_awq": ""}
    packing = str(settings.get("packing_format", "auto_round:auto_gptq")).rpartition(":")[2]
    if settings.get("data_type", "int") != "int" or packing not in layouts:
        raise unreadable(f"auto-round's {packing} packing of {settings.get('data_type', 'int')}")
    floats = [
        name for name, own in (settings.get("extra_config") or {}).items() if own.get("bits") == 16
    ]
    own = {**settings, "ignore": floats, "checkpoint_format": layouts[packing]}
    return (Gptq if layouts[packing] else Awq)(own, dtype)


_BY_METHOD: dict[str, Callable[[Mapping[str, Any], torch.dtype], Scheme]] = {
    "auto-round": _auto_round,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": GptOssMxfp4,
}


def _method_of(settings: Mapping[str, Any]) -> str:
    """ModelOpt has signed its work in several ways."""
    producer = settings.get("producer")
    maker = producer.get("name") if isinstance(producer, Mapping) else None
    method = str(settings.get("quant_method") or settings.get("quant_library") or maker or "")
    return "modelopt" if "modelopt" in method.lower() else method.lower() or "an unknown method"


def scheme_of(config: PreTrainedConfig, dtype: torch.dtype) -> Scheme | None:
    """None for a checkpoint of floats. Raises `SetupError` for a variant that cannot be read."""
    if not (settings := quantization_of(config)):
        return None
    if not isinstance(settings, Mapping):  # a model that transformers has loaded and repacked
        raise unreadable(f"a {type(settings).__name__} in memory")
    method = _method_of(settings)
    if method not in _BY_METHOD:
        raise unreadable(f"{method[:40]!r}", f"it reads {', '.join(_BY_METHOD)}")
    try:
        return _BY_METHOD[method](settings, dtype)
    except SetupError:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise unreadable(f"a {method} config that is not well formed ({error!r:.100})") from None
