"""The engines that `benchmarks.gpu` times. Each opens a model's folder and gives a `Timer`."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.doctor.rates import Timer, timer_of


@contextmanager
def shoal(settings: EngineSettings) -> Iterator[Timer]:
    with LLM(**settings.model_dump(exclude_unset=True)) as llm:
        print(f"  {llm.kernels} kernels", flush=True)  # a failed check is logged
        yield timer_of(llm)


@contextmanager
def vllm(settings: EngineSettings, python: str) -> Iterator[Timer]:
    """It makes random weights of its own, from the folder's config."""
    keywords = {
        "model": settings.model,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "tensor_parallel_size": settings.tensor_parallel,
        **settings.model_dump(include={"dtype", "quantization", "kv_cache_dtype", "max_model_len"}),
    }
    command = [python, "-P", str(Path(__file__).with_name("gpu_vllm.py")), json.dumps(keywords)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def seconds(prompts: list[list[int]], tokens: int) -> float:
            assert child.stdin and child.stdout  # noqa: PT018
            print(json.dumps([prompts, tokens]), file=child.stdin, flush=True)
            if not (answer := child.stdout.readline()):
                raise RuntimeError("vLLM ended; its reason is above")
            return float(answer)

        yield seconds


@contextmanager
def generate_batch(settings: EngineSettings, attention: str) -> Iterator[Timer]:
    """transformers' continuous batching, from the first request's arrival to the last one's end."""
    config = transformers.AutoConfig.from_pretrained(settings.model)
    with torch.device(settings.device):
        model: Any = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, settings.dtype), attn_implementation=attention
        ).eval()
    small = {"num_blocks": 16, "max_batch_tokens": 64} if settings.device == "cpu" else {}
    batching = transformers.ContinuousBatchingConfig(**small)  # type: ignore[arg-type]

    def seconds(prompts: list[list[int]], tokens: int) -> float:
        options = transformers.GenerationConfig(
            max_new_tokens=tokens, do_sample=False, eos_token_id=-1
        )
        results = model.generate_batch(
            prompts, options, batching, progress_bar=False, persistent_manager=True
        ).values()
        if [len(result.generated_tokens) for result in results] != [tokens] * len(prompts):
            raise RuntimeError("generate_batch did not finish every request")
        start = min(result.created_time for result in results)
        return float(max(result.lifespan[1] for result in results) - start)

    try:
        yield seconds
    finally:
        model.destroy_cached_continuous_batching_manager()
