"""The reference's rules against transformers' own routers, for families that have no file yet."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRouter
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

from shoal.engine.errors import SetupError
from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.operands import Norm
from shoal.worker.kernels.routing import RoutingRule
from shoal.worker.loading.weights import LoadedWeights
from shoal.worker.models.sharding import Division
from shoal.worker.models.slices import Slices
from shoal.worker.models.sublayers.mixture import MixturePlan, SharedExpert
from shoal.worker.models.sublayers.router import RouterPlan
from tests.worker.kernels.cases import reference
from tests.worker.kernels.mixtures import RULES, assert_sound_choices

HIDDEN, WIDTH = 24, 10


@torch.no_grad()
def randomized(kind, model_type, **sizes):
    torch.manual_seed(0)
    sizes |= {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    module = kind(AutoConfig.for_model(model_type, experts_implementation="eager", **sizes))
    for tensor in module.state_dict().values():
        tensor.normal_(0, 0.3)
    weights = LoadedWeights({f"mlp.{name}": x for name, x in module.state_dict().items()})
    slices = Slices(weights, Floats(torch.float32), reference(), HIDDEN, Division(0, 1, True))
    return module.requires_grad_(False), slices, torch.randn(50, HIDDEN)


def assert_same_outputs(router, shared, module, slices, x):
    mixture = MixturePlan(["mlp"], router, WIDTH, "silu", shared=shared).load(slices)(None)
    torch.testing.assert_close(mixture(x, [], slices.kernels, Solo()), module(x[None])[0])


def test_deepseek_s_groups_and_shared_experts():
    sizes = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
    parts = randomized(DeepseekV3MoE, "deepseek_v3", n_shared_experts=2, **sizes)
    rule = RoutingRule(12, 3, "sigmoid", scale=2.5, groups=4, kept_groups=2)
    router = RouterPlan(rule, choice_bias="gate.e_score_correction_bias")
    assert_same_outputs(router, SharedExpert("shared_experts", 2 * WIDTH), *parts)


def test_qwen_s_gated_shared_expert():
    sizes = {"num_experts": 7, "num_experts_per_tok": 3, "shared_expert_intermediate_size": 30}
    parts = randomized(Qwen3_5MoeSparseMoeBlock, "qwen3_5_moe_text", **sizes)
    router = RouterPlan(RoutingRule(7, 3), shared_gate="shared_expert_gate")
    assert_same_outputs(router, SharedExpert("shared_expert", 30), *parts)


def test_gemma_s_normed_input_and_scales():
    module, slices, x = randomized(Gemma4TextRouter, "gemma4_text", num_experts=7, top_k_experts=3)
    plan = RouterPlan(RoutingRule(7, 3), "mlp.proj", expert_scales="mlp.per_expert_scale")
    normed = slices.kernels.add_rms_norm(x, None, Norm(module.scale * HIDDEN**-0.5, module.eps))
    choice, (_, weights, experts) = slices.kernels.route(normed, *plan.load(slices)), module(x)
    assert choice.experts.tolist() == experts.tolist()
    torch.testing.assert_close(choice.weights, weights)


@pytest.mark.parametrize("rule", RULES)
def test_ties_and_broken_tokens(rule):
    assert_sound_choices(reference(), RULES[rule])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (RoutingRule(4, 5), "5 of 4 experts"),
        (RoutingRule(4, 0), "0 of 4 experts"),
        (RoutingRule(8, 3, groups=4, kept_groups=1), "3 of 2 experts"),
        (RoutingRule(8, 2, groups=3, kept_groups=1), "cannot form 3 groups"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(rule, message):
    with pytest.raises(SetupError, match=message):
        RouterPlan(rule)
