"""Encoders. A family maps its config and its tensors' names onto an `EncoderPlan`."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from shoal.worker.pooling.encoders import bert, modernbert
from shoal.worker.pooling.encoders.plan import EncoderPlan

ENCODER_FAMILIES: dict[str, Callable[[PreTrainedConfig], EncoderPlan]] = {
    "bert": bert.describe,
    "roberta": bert.describe_roberta,
    "xlm-roberta": bert.describe_roberta,
    "camembert": bert.describe_roberta,
    "distilbert": bert.describe_distilbert,
    "mpnet": bert.describe_mpnet,
    "modernbert": modernbert.describe,
}
