"""Starts a replica on random weights, and reports its checks, its answers and its speed."""

import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils import logging as transformers_logging

from shoal.engine.errors import ShoalError
from shoal.engine.settings import EngineSettings
from shoal.worker.checks import Check
from shoal.worker.devices.availability import cuda_failure, has_gpu_hardware
from shoal.worker.doctor.limits import DeviceLimits, LeastWork, measure_limits, rate_lines
from shoal.worker.doctor.machine import describe_machine
from shoal.worker.doctor.random_checkpoint import save_random_checkpoint
from shoal.worker.doctor.rates import TrialLoad, measure_rates, timer_of
from shoal.worker.doctor.scratch import scratch_folder
from shoal.worker.llm.model import LLM

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# The shapes of SmolLM2-135M and Llama 3.2 1B.
SHAPES = {"cpu": (49152, 576, 1536, 30, 9, 3), "cuda": (128256, 2048, 8192, 16, 32, 8)}
LOADS = {"cpu": TrialLoad(32, 32, 16, 512, 1), "cuda": TrialLoad()}
_MOST_GPUS = 8
# In standard deviations of the logits. Rounding to bfloat16 gives a few hundredths, and a wrong
# attention several.
_TOLERANCE = 0.25


class Examination:
    """Each line is told as soon as it is known, so that a crash or a hang leaves a report too."""

    def __init__(self, tell: Callable[[str], object]) -> None:
        self._tell = tell
        self.failures = 0

    def run(self, asked: dict[str, Any], seconds: float) -> None:
        """`asked` holds some of the engine's settings."""
        for line in describe_machine():
            self._say(line)
        if asked.get("device", "auto") == "auto":
            failure = cuda_failure()
            asked = asked | {"device": "cpu" if failure else "cuda"}
            if failure and has_gpu_hardware():
                self._record(Check("CUDA", failure, "the CPU"))
        try:
            with scratch_folder() as folder:
                self._try_replica(_settings(folder, asked), seconds)
        except Exception as error:
            is_ours = isinstance(error, ShoalError)
            self._record(Check("running a model", str(error) if is_ours else repr(error)))
            for frame in [] if is_ours else traceback.extract_tb(error.__traceback__):
                file = "/".join(Path(frame.filename).parts[-2:])
                self._say(f"    {file}:{frame.lineno} in {frame.name}")
        self._say(f"\n{self.failures} failed" if self.failures else "\nAll checks passed")

    def _try_replica(self, settings: EngineSettings, seconds: float) -> None:
        sizes = dict(zip(_SIZES, SHAPES[settings.device], strict=True))
        config = AutoConfig.for_model("llama", **sizes, tie_word_embeddings=True)
        config.max_position_embeddings = 4096
        save_random_checkpoint(Path(settings.model), config, getattr(torch, settings.dtype))
        self._say(
            f"\nModel: a Llama of {config.num_hidden_layers} layers, {config.hidden_size} wide, "
            f"with random weights in {settings.dtype}, on {settings.tensor_parallel} "
            f"{settings.device} rank(s){', deterministic' * settings.deterministic}"
        )
        started = time.perf_counter()
        with LLM(**settings.model_dump(exclude_unset=True)) as llm:
            self._say(f"Kernels: {llm.kernels}; ready in {time.perf_counter() - started:.0f} s")
            self._say("\nChecks")
            self._record_ranks(llm.checks)
            self._record(Check("answers against transformers", _difference(llm, settings.model)))
            if seconds:
                self._time(llm, config, settings, seconds)

    def _record_ranks(self, checks: list[list[Check]]) -> None:
        for name in dict.fromkeys(check.name for own in checks for check in own):
            faulty = [
                (rank, check)
                for rank, own in enumerate(checks)
                for check in own
                if check.name == name and check.fault
            ]
            for rank, check in faulty:
                self._record(Check(f"{name}, on rank {rank}", check.fault, check.replacement))
            if not faulty:
                self._record(Check(name))

    def _time(
        self, llm: LLM, config: PreTrainedConfig, settings: EngineSettings, seconds: float
    ) -> None:
        load, limits = LOADS[settings.device], measure_limits(llm.device, llm.dtype)
        if settings.device == "cuda":
            limits = DeviceLimits(*(settings.tensor_parallel * limit for limit in limits))
        self._say(f"\nSpeed, against {limits}")
        rates = measure_rates(timer_of(llm), load, config.vocab_size, seconds)
        shares = LeastWork(config, settings).shares(rates, load, limits)
        for line in rate_lines(rates, load, shares):
            self._say(f"  {line}")

    def _record(self, check: Check) -> None:
        if check.fault is None:
            self._say(f"  ok      {check.name}")
            return
        self.failures += 1
        instead = f"; {check.replacement} is used instead" if check.replacement else ""
        self._say(f"  FAILED  {check.name}: {check.fault}{instead}")

    def _say(self, line: str) -> None:
        home = str(Path.home()).rstrip("/")  # a path in a fault may hold the user's name
        self._tell(line.replace(f"{home}/", "~/") if home else line)


def _settings(folder: str, asked: dict[str, Any]) -> EngineSettings:
    load, on_gpu = LOADS[asked["device"]], asked["device"] == "cuda"
    tokens = load.streams * (2 * load.prompt + load.output) + load.long_prompts * load.longest
    defaults = {
        "dtype": "bfloat16",
        "tensor_parallel": max(min(torch.cuda.device_count(), _MOST_GPUS), 1) if on_gpu else 1,
        "num_blocks": tokens // 16 + 64,  # and no more, so that it can run beside other work
        "max_model_len": max(load.longest, 128),
        "speculation": "off",
    }
    return EngineSettings.model_validate({"model": folder} | defaults | asked)


@torch.no_grad()
def _difference(llm: LLM, folder: str) -> str | None:
    """Two prompts side by side and their decodes, against transformers in float32 on the CPU."""
    random = torch.Generator().manual_seed(0)
    prompts = [torch.randint(llm.config.vocab_size, (n,), generator=random) for n in (37, 5)]
    options = {"max_new_tokens": 8, "ignore_eos": True, "logprobs": 5}
    results = [handle.result() for handle in [llm.submit(p, **options) for p in prompts]]
    transformers_logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    errors = []
    for result in results:
        assert result.logprobs is not None
        tokens = torch.tensor([result.prompt_ids + result.token_ids[:-1]])
        rows = model(tokens, logits_to_keep=len(result.logprobs)).logits[0].log_softmax(1)
        for row, entry in zip(rows, result.logprobs, strict=True):
            errors += [(row[token] - logprob).abs() / row.std() for token, logprob in entry.top]
    worst = torch.stack(errors).max().item()
    return None if worst <= _TOLERANCE else f"logits are off by {worst:.2f} standard deviations"
