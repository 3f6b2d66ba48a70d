"""How a prompt becomes a model's inputs: as the start of the output, or through an encoder."""

from dataclasses import dataclass
from typing import Any

from shoal.engine.errors import InvalidRequest
from shoal.engine.inputs import Inputs
from shoal.engine.options.model import Options
from shoal.engine.pooling.recipe import PoolingTask, recipe_of


class PromptForm:
    """The output continues the prompt."""

    def inputs(self, prompt_ids: list[int], options: Options) -> Inputs:
        return Inputs(prompt_ids, salt=options.cache_salt)

    def own_length(self, prompt_len: int) -> int:
        """How much of the output's context the prompt takes."""
        return prompt_len

    def check(self, options: Options) -> None:
        """Refuse the options that have no meaning in this form."""


class Encoded(PromptForm):
    """An encoder-decoder's: the prompt is an attachment, and the output follows a start token."""

    def inputs(self, prompt_ids: list[int], options: Options) -> Inputs:
        return Inputs([self.start_token(options)], prompt_ids, options.cache_salt)

    def own_length(self, prompt_len: int) -> int:
        return 1

    def check(self, options: Options) -> None:
        if options.prompt_logprobs is not None or options.token_healing:
            raise InvalidRequest("prompt_logprobs and token_healing need a decoder-only model")
        if options.guidance_scale not in (None, 1):
            raise InvalidRequest("guidance_scale needs a decoder-only model")

    @staticmethod
    def start_token(options: Options) -> int:
        for token_id in (options.decoder_start_token_id, options.bos_token_id):
            if token_id is not None:
                return token_id
        raise InvalidRequest("an encoder-decoder model needs a decoder_start_token_id")


@dataclass(frozen=True)
class Pooled(PromptForm):
    """The prompt gives one vector, and nothing is generated.

    A text that must be read whole is an attachment, and one token stands for its row of output.
    """

    task: PoolingTask
    reads_whole: bool

    def inputs(self, prompt_ids: list[int], options: Options) -> Inputs:
        return Inputs([0], prompt_ids) if self.reads_whole else super().inputs(prompt_ids, options)

    def check(self, options: Options) -> None:
        raise InvalidRequest(f"model: it generates no text; {USES[self.task]}")


USES = {
    "embed": "it gives embeddings, by /v1/embeddings, gRPC's Embed or LLM.embed",
    "rerank": "it scores documents, by /v1/rerank, gRPC's Rerank or LLM.rerank",
}
CONTINUED, ENCODED = PromptForm(), Encoded()


def form_of(config: Any) -> PromptForm:
    """`config` is transformers'."""
    if recipe := recipe_of(config):
        return Pooled(recipe.task, recipe.reads_whole)
    return ENCODED if config.is_encoder_decoder else CONTINUED
