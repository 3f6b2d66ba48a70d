"""Tiny random checkpoints in which every weight matters."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.models import BOS, EOS, PAD, TINY, byte_tokenizer

_TOKENS = {"vocab_size": 259, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
T5 = _TOKENS | {
    "d_model": 48,
    "d_kv": 12,
    "d_ff": 70,
    "num_heads": 5,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": PAD,
}
BART = _TOKENS | {
    "d_model": 48,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 70,
    "decoder_ffn_dim": 50,
    "max_position_embeddings": 256,
    "init_std": 0.2,
}


@torch.no_grad()
def perturb(model):
    """Norms start at one and biases at zero, which would hide a mistake in either."""
    for name, value in model.state_dict().items():
        if value.is_floating_point() and (value.dim() == 1 or name.endswith("bias")):
            value += 0.1 * torch.randn_like(value)
    return model.eval()


def save_family(folder, model_type, **overrides):
    """Save a float32 checkpoint with a tokenizer, and return transformers' model, on eager."""
    torch.manual_seed(0)
    sizes = {"t5": T5, "mt5": T5, "bart": BART, "mbart": BART}.get(model_type, TINY)
    config = AutoConfig.for_model(model_type, **(sizes | overrides))
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = perturb(auto.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model
