"""What a prefill replica is sent, and which models can have one."""

from shoal.cluster.transport import wire
from shoal.engine.errors import SetupError
from shoal.engine.messages import Request
from shoal.engine.options.model import Options
from shoal.engine.prompt_forms import CONTINUED, PromptForm
from shoal.engine.settings import EngineSettings
from shoal.engine.tiers.prefixes import skipped_outputs


def check_prefill(settings: EngineSettings, form: PromptForm) -> None:
    if not settings.prefix_caching:
        raise SetupError("prefill_replicas needs prefix_caching, which gives blocks their names")
    if form is not CONTINUED:
        raise SetupError(
            "prefill_replicas needs a decoder-only model that generates text; an encoder-decoder, "
            "an embedder or a reranker has no prompt's KV to hand on"
        )


def prompt_alone(request: Request) -> Request:
    """It has the same KV as the request's first sequence, and ends at its first token."""
    options = request.options
    return Request(
        id=wire.prefill_id(request.id),
        prompt_ids=request.prompt_ids + skipped_outputs(request)[0],
        options=Options(max_new_tokens=1, cache_salt=options.cache_salt, priority=options.priority),
        share=request.share,
        adapter=request.adapter,
        images=request.images,
    )
