import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from shoal.engine.settings import EngineSettings
from shoal.worker.forecast import forecast
from shoal.worker.models.stock.hollow import hollow_model


class Allocations(TorchDispatchMode):
    """Stops at a tensor that is too large, which an operating system may grant and never back."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.largest = max(self.largest, result.untyped_storage().nbytes())
            assert self.largest < 64 << 20, f"{func} made a tensor of {tuple(result.shape)}"
        return result


@pytest.mark.parametrize(
    ("family", "layers"), [("deepseek_v3", 4), ("mixtral", 1), ("qwen3_moe", 1), ("gpt_oss", 2)]
)
def test_planning_allocates_no_weights(tmp_path, family, layers):
    AutoConfig.for_model(family, num_hidden_layers=layers).save_pretrained(tmp_path)
    with Allocations() as allocations:
        plan = forecast(EngineSettings(model=str(tmp_path)), 1 << 40).memory_plan
    assert 0 < 50 * allocations.largest < plan.usage[0].weights


def test_a_buffer_made_from_a_tensor_of_a_parameter_s_shape_keeps_its_values():
    sizes = {"hidden_size": 1024, "vocab_size": 1024, "max_position_embeddings": 1024}
    layers = {"num_layers": 1, "attention_types": [[["global"], 1]]}
    config = AutoConfig.for_model("gpt_neo", **sizes, **layers)
    model, whole = hollow_model(config), AutoModelForCausalLM.from_config(config)
    assert all(parameter.is_meta for parameter in model.parameters())
    [buffer], [expected] = model.buffers(), whole.buffers()
    assert buffer.squeeze().shape == model.lm_head.weight.shape
    assert torch.equal(buffer, expected)
