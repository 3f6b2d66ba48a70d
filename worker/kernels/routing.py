"""Which experts a token goes to, and with what weights. A family's rule is data."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class RoutingRule:
    """From a router's logits to a token's slots: the chosen experts, best first, then the shared.

    A tie goes to the lower expert. Shared experts are numbered after the routed ones.
    """

    routed: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # whether the chosen scores are divided by their sum
    scale: float = 1.0  # of the chosen experts' weights
    # Only the experts of the best groups may be chosen. A group counts as its best two together.
    groups: int = 1
    kept_groups: int = 1
    shared: int = 0  # experts that every token goes to, with a weight of 1
    shared_gate: bool = False  # or with the sigmoid of one more logit, the router's last
    weighs_inputs: bool = False  # whether a weight multiplies an expert's input, not its output
    choice_bias: Tensor | None = None  # float32 [routed]; moves the choice, and never a weight
    expert_scales: Tensor | None = None  # float32 [routed]; as `scale`

    @property
    def slots(self) -> int:
        return self.chosen + self.shared

    @property
    def is_grouped(self) -> bool:
        return self.kept_groups < self.groups


@dataclass(frozen=True, slots=True)
class ExpertChoice:
    experts: Tensor  # int32 [tokens, slots]
    weights: Tensor  # float32 [tokens, slots]


def choose_experts(logits: Tensor, rule: RoutingRule) -> ExpertChoice:
    """The rule in plain torch, on float32 logits."""
    logits, gate = logits[:, : rule.routed], logits[:, rule.routed :]
    scores = logits.softmax(1) if rule.scoring == "softmax" else logits.sigmoid()
    if rule.choice_bias is not None:
        merits = scores + rule.choice_bias
    else:  # logits rank alike, and still differ where scores have saturated
        merits = scores if rule.is_grouped else logits
    if rule.is_grouped:
        groups = torch.unflatten(merits, 1, (rule.groups, -1))
        dropped = _ranking(groups.topk(2).values.sum(2))[:, rule.kept_groups :, None]
        merits = groups.scatter(1, dropped.expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    experts = _ranking(merits)[:, : rule.chosen]
    weights = scores.gather(1, experts)
    if rule.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= rule.scale
    if rule.expert_scales is not None:
        weights *= rule.expert_scales[experts]
    shared = rule.routed + torch.arange(rule.shared, device=logits.device).expand(len(logits), -1)
    share = gate.sigmoid() if rule.shared_gate else logits.new_ones(len(logits), 1)
    return ExpertChoice(
        torch.cat([experts, shared], 1).int(), torch.cat([weights, share.expand_as(shared)], 1)
    )


def _ranking(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
