"""What an engine refuses of a prompt's images."""

from shoal.engine.errors import InvalidRequest
from shoal.engine.inputs import Inputs
from shoal.engine.options.model import Options
from shoal.engine.plan import Capacity


def check_images(inputs: Inputs, options: Options, capacity: Capacity) -> None:
    for index, image in enumerate(inputs.images):
        if not capacity.max_image_tokens:
            raise InvalidRequest(
                "images: this model runs without a vision tower; its start-up log says why"
            )
        if image.num_tokens > capacity.max_image_tokens:
            raise InvalidRequest(
                f"image {index + 1} takes {image.num_tokens} tokens, and this model has room for "
                f"images of {capacity.max_image_tokens}; send a smaller one"
            )
        if image.stop > len(inputs.token_ids):
            raise InvalidRequest(f"image {index + 1} does not end within the prompt")
        if not image.is_bidirectional:
            continue
        if options.prompt_logprobs is not None:
            raise InvalidRequest(
                "prompt_logprobs: not supported with images on this model, in which an image's "
                "tokens attend to those after them"
            )
        if (longest := max(stop - start for start, stop in image.runs)) > capacity.max_batch_tokens:
            raise InvalidRequest(
                f"image {index + 1} needs a step of {longest} tokens, and max_batch_tokens is "
                f"{capacity.max_batch_tokens}"
            )
