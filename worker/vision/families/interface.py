"""What differs between the families that take images.

transformers' whole processors load video processors, which need torchvision. So only their image
processors run, and each family says here what its processor writes in an image's place.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from shoal.engine.errors import InvalidRequest
from shoal.engine.images.markup import ImageLayout

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedConfig

Arrays = Mapping[str, NDArray[Any]]

_TRIAL_SIZE = (50, 230)  # narrow, so that it makes few tiles


class TowerPass(NamedTuple):
    """One call of the model's `get_image_features`: an image, or one of its tiles."""

    arrays: Arrays
    num_tokens: int
    grid: tuple[int, int] | None = None


class DecoderTraits(NamedTuple):
    """What the decoder does with an image's tokens, beside taking features as their embeddings."""

    filler_id: int = 0  # the token whose per-layer embeddings they have
    deep_layers: int = 0  # the first layers, after each of which more features are added
    rotary_sections: tuple[int, ...] = ()  # how many frequencies go by time, height and width
    is_bidirectional: bool = False
    only_windows: bool = False  # whether layers with no window stay causal all the same


class ImageFamily(ABC):
    MODULES: ClassVar[tuple[str, ...]]  # of the model, that make the features
    ARGUMENTS: ClassVar[tuple[str, ...]]  # of `get_image_features`, that `generate()` must have
    FIXED: ClassVar[Mapping[str, Any]] = {}  # what the whole processor sets for the image processor

    def __init__(
        self, config: "PreTrainedConfig", saved: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> None:
        self.config: Any = config
        self.vision = self.config.vision_config
        self.saved, self.overrides = saved, overrides

    @cached_property
    def module(self) -> Any:
        folder = self.processor_name[0]
        return import_module(f"transformers.models.{folder}.image_processing_pil_{folder}")

    @cached_property
    def processor(self) -> Any:
        kind = getattr(self.module, f"{self.processor_name[1]}ImageProcessorPil")
        try:
            return kind.from_dict(self.settings_for(kind))
        except Exception as error:  # transformers reports a bad setting in many ways
            raise InvalidRequest(f"the model's image processor is broken: {error!s:.200}") from None

    def settings_for(self, processor_class: Any) -> dict[str, Any]:
        return {**self.saved, **self.FIXED, **self.overrides}

    def process(self, image: "Image", **options: Any) -> Arrays:
        # A picture that is three pixels high could be taken to have its channels first.
        options |= {"return_tensors": "np", "input_data_format": "channels_last"}
        return dict(self.processor(image, **options))

    def try_processor(self) -> None:
        """Raises if its settings are of no use, or give other tokens than a layout has."""
        from PIL import Image

        height, width = _TRIAL_SIZE
        passes = self.passes(self.process(Image.new("RGB", (width, height), "white")))
        made = sum(each.num_tokens for each in passes)
        if made != (expected := self.layout(height, width, "", None).num_tokens):
            raise ValueError(f"it makes {made} tokens of a picture that should have {expected}")

    def mend(self, model: Any) -> None:  # noqa: B027 (most need nothing)
        """Work around a fault of transformers' model."""

    @property
    def traits(self) -> DecoderTraits:
        return DecoderTraits()

    @property
    def pass_tokens(self) -> int | None:
        """The most of one pass, unless a pass takes a whole image of any size."""
        return None

    @property
    def patch_elements(self) -> int:
        """That are alive at once in the tower, for each patch."""
        return int(3 * self.vision.intermediate_size + 12 * self.vision.hidden_size)

    @property
    @abstractmethod
    def processor_name(self) -> tuple[str, str]:
        """Its folder in transformers, and the start of its class's name."""

    @property
    @abstractmethod
    def max_tokens(self) -> int: ...

    @property
    @abstractmethod
    def patches_per_token(self) -> int: ...

    def marker(self, token: str, tokenizer: Any) -> str:
        """This and the next two are `ImageMarkup`'s."""
        return token

    def written(self, token: str, tokenizer: Any) -> str:
        return self.marker(token, tokenizer)

    @abstractmethod
    def layout(self, height: int, width: int, token: str, tokenizer: Any) -> ImageLayout: ...

    @abstractmethod
    def passes(self, arrays: Arrays) -> list[TowerPass]:
        """Of the processor's output for any number of images."""


@dataclass(frozen=True)
class FamilyMarkup:
    """An `ImageMarkup`."""

    family: ImageFamily
    tokenizer: Any
    token_id: int
    token: str

    @property
    def marker(self) -> str:
        return self.family.marker(self.token, self.tokenizer)

    @property
    def written(self) -> str:
        return self.family.written(self.token, self.tokenizer)

    @property
    def is_bidirectional(self) -> bool:
        return self.family.traits.is_bidirectional

    def layout(self, height: int, width: int) -> ImageLayout:
        return self.family.layout(height, width, self.token, self.tokenizer)
