"""Calls one of transformers' processors, and reports its failure as the request's."""

from dataclasses import dataclass

from torch import Tensor

from shoal.engine.errors import InvalidRequest
from shoal.engine.sampling.pipeline import Processor


@dataclass(eq=False)
class StockProcessor:
    processor: Processor

    @property
    def stands_for(self) -> type:
        return type(self.processor)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        try:
            return self.processor(input_ids, scores)
        except OverflowError:
            raise InvalidRequest(f"the options make {self.stands_for.__name__} overflow") from None
        except (ValueError, IndexError) as error:
            raise InvalidRequest(f"{self.stands_for.__name__} failed: {error!s:.300}") from error
