"""Quantizes checkpoints with other people's code, which also says what the weights then are."""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from zlib import crc32

import torch
import torch.nn.functional as F
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

PROJECTIONS = r"layers\.\d+\..*(proj\w*|w[123]|fc|h_to_4h|4h_to_h|dense|key_value)$"


class Writer(NamedTuple):
    config: dict
    write: Callable  # weight -> (its tensors by their last names, what they decode to)


def linear_of(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    linear.weight.data = weight.clone()
    return linear


def compressed(layout, **arguments):
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=arguments, format=layout)
    config = ct.QuantizationConfig(config_groups={"all": scheme}, format=layout, ignore=["lm_head"])
    return Writer(json.loads(config.model_dump_json()), partial(_compress, scheme))


def _compress(scheme, weight):
    module, arguments = linear_of(weight), scheme.weights
    ct.initialize_module_for_quantization(module, scheme)
    (outputs, inputs), whole = weight.shape, None
    height, width = arguments.block_structure or (1, arguments.group_size or inputs)
    height = outputs if arguments.strategy == "tensor" else height
    tiles = F.pad(weight, (0, -inputs % width, 0, -outputs % height))
    tiles = tiles.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    if arguments.strategy == "tensor_group":
        whole = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, whole)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape)
    module.weight_zero_point.data = zero.reshape(module.weight_scale.shape)
    compress_module(module)
    tensors = {key: value.clone() for key, value in module.state_dict().items()}
    decompress_module(module)
    return tensors, module.weight.data.float()


def _finely_decoded(writer):
    """compressed-tensors decodes FP4 in bfloat16, so each code is found again from its result."""

    def write(weight):
        tensors, coarse = writer.write(weight)
        if "weight_global_scale" not in tensors:
            return tensors, coarse  # a power of two loses nothing
        scales = tensors["weight_scale"].float() / tensors["weight_global_scale"]
        scales = scales.repeat_interleave(16, 1)
        return tensors, (2 * coarse / scales).nan_to_num().round() / 2 * scales

    return writer._replace(write=write)


def _renamed(writer, config, **changes):
    """`changes` has a new name and a function for each tensor."""

    def write(weight):
        tensors, decoded = writer.write(weight)
        own = {name: change(tensors[old]) for old, (name, change) in changes.items()}
        return own | {"input_scale": torch.tensor(0.3)}, decoded

    return Writer(config, write)


def _on_a_grid(weight, bits, group, is_symmetric):
    groups = weight.unflatten(1, (-1, weight.shape[1] if group < 0 else group))
    scales = (groups.abs().amax(2) / (2 ** (bits - 1) - 2)).half().float()
    zeros = 2 ** (bits - 1) + torch.randint_like(scales, -1, 2) * (not is_symmetric)
    return scales, zeros, ((groups / scales[..., None]).round() * scales[..., None]).flatten(1)


def gptq(bits=4, group=32, sym=True, desc_act=False, layout="gptq"):
    def write(weight, seed=0):
        from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

        kind = (qlinear_torch_zp if layout == "gptq" else qlinear_torch).QuantLinear
        scales, zeros, decoded = _on_a_grid(weight, bits, group, sym)
        packed = kind(bits, group, *weight.shape[::-1], bias=False, g_idx=True)
        packed.device = "cpu"
        if desc_act:  # projections that read the same input have the same order
            order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
            scales, zeros, decoded = _on_a_grid(weight[:, order], bits, group, sym)
            decoded, packed.g_idx = decoded[:, order.argsort()], packed.g_idx[order.argsort()]
            # The packer takes groups in order, so it is given the codes themselves.
            codes = decoded / scales[:, packed.g_idx] + zeros[:, packed.g_idx]
            offsets = zeros.repeat_interleave(group, 1)
            packed.pack(linear_of(codes - offsets), torch.ones_like(scales), zeros, device="cpu")
            packed.scales = scales.t().half()
        else:
            packed.pack(linear_of(decoded), scales, zeros, device="cpu")
        return packed.state_dict(), decoded

    config = {"bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return Writer(config | {"quant_method": "gptq", "checkpoint_format": layout}, write)


def _awq(weight):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM

    scales, zeros, decoded = _on_a_grid(weight, 4, 32, is_symmetric=False)
    grid = {"scales": scales.t().contiguous(), "zeros": zeros.t().contiguous(), "device": "cpu"}
    return WQLinear_GEMM.from_linear(linear_of(decoded), 4, 32, **grid).state_dict(), decoded


_fp8 = partial(compressed, "float-quantized", type="float", num_bits=8)
_packed = partial(compressed, "pack-quantized", type="int")
_same = torch.clone
_NVFP4 = _finely_decoded(
    compressed(
        "nvfp4-pack-quantized",
        **{"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
        **{"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn},
    )
)
WRITERS = {
    "fp8 by tensor": _renamed(
        _fp8(strategy="tensor"),
        {"quant_method": "fp8", "activation_scheme": "static"},
        weight=("weight", _same),
        weight_scale=("weight_scale", torch.squeeze),
    ),
    "fp8 in ragged blocks": _renamed(
        _fp8(strategy="block", block_structure=[64, 64]),
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        weight=("weight", _same),
        weight_scale=("weight_scale_inv", _same),
    ),
    "fp8 by channel": _fp8(strategy="channel"),
    "w8a8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "w8a8, asymmetric": compressed(
        "int-quantized", num_bits=8, strategy="channel", symmetric=False
    ),
    "w8a16": _packed(num_bits=8, strategy="group", group_size=32),
    "w4a16": _packed(num_bits=4, strategy="group", group_size=32),
    "w4a16 by channel": _packed(num_bits=4, strategy="channel"),
    "w4a16, asymmetric": _packed(num_bits=4, strategy="group", group_size=32, symmetric=False),
    "gptq": gptq(),
    "gptq, 8 bits by channel": gptq(bits=8, group=-1, sym=False),
    "gptq v2": gptq(sym=False, layout="gptq_v2"),
    "gptq in activation order": gptq(sym=False, desc_act=True),
    "awq": Writer({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, _awq),
    "mxfp4": compressed(
        "mxfp4-pack-quantized",
        **{"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32},
        **{"scale_dtype": torch.uint8, "zp_dtype": torch.uint8},
    ),
    "nvfp4": _NVFP4,
    "modelopt nvfp4": _renamed(
        _NVFP4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        weight_packed=("weight", _same),
        weight_scale=("weight_scale", _same),
        weight_global_scale=("weight_scale_2", lambda scale: 1 / scale.squeeze()),
    ),
}


def rewrite(folder, tensors, config=None):
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    if config is not None:
        saved = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": config}))


def as_transformers_runs(folder, floats):
    twin = shutil.copytree(folder, folder / "decoded", dirs_exist_ok=True)
    rewrite(twin, floats, {})
    saved = json.loads((twin / "config.json").read_text())
    del saved["quantization_config"]
    (twin / "config.json").write_text(json.dumps(saved))
    auto = AutoModelForSeq2SeqLM if saved.get("is_encoder_decoder") else AutoModelForCausalLM
    return auto.from_pretrained(twin, attn_implementation="eager")


def quantize(folder, kind, modules=PROJECTIONS, **config):
    """Quantize a checkpoint in place, and return transformers' model of what it decodes to."""
    writer, stored = WRITERS[kind], load_file(folder / "model.safetensors")
    floats = {name: tensor.clone() for name, tensor in stored.items()}
    for name in floats:
        module = name.removesuffix(".weight")
        if module != name and re.search(modules, module):
            seed = {"seed": crc32(module.rpartition(".")[0].encode())} if "order" in kind else {}
            tensors, floats[name] = writer.write(stored.pop(name).clone(), **seed)
            stored |= {f"{module}.{key}": tensor for key, tensor in tensors.items()}
    model = as_transformers_runs(folder, floats)
    rewrite(folder, stored, writer.config | config)
    return model
