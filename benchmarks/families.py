"""Tries every causal-LM family of the installed transformers, on a tiny random checkpoint.

    TRITON_INTERPRET=1 python -m benchmarks.families [FAMILY ...] [--write docs/models.md]

A family matches if, in float32, `LLM.generate` gives `generate()`'s tokens for prompts longer than
the window and the chunk, and if at 1, 2 and 3 ranks its logits at every position are those of a
plain forward pass. One that runs on stock modules is then served on the simulated GPU, to see
whether it is captured in CUDA graphs. The exit status is 1 if any family is wrong.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shoal.worker.models.stock.blueprint  # noqa: F401 (once, before the forks)
from benchmarks.tiny_configs import tiny_config
from shoal.engine.errors import SetupError
from shoal.worker import LLM
from tests.models import TINY
from tests.simulated_cuda.device import gpu, install
from tests.worker.driver import assert_matches, random_tokens
from tests.worker.families import HYBRIDS, perturb
from tests.worker.threads import ThreadRanks

MATCH, REFUSED, UNBUILT, WRONG = "Match", "Refused", "Could not be built tiny", "Wrong"
MAX_WEIGHTS = 30_000_000
NEW_TOKENS = 6
TIMEOUT_S = 600
PROMPTS = [torch.tensor([ids]) for ids in random_tokens([37, 5], 250)]
FUSED, CAPTURED = "**Captured**, on the fused decoder", "**Captured**, on stock modules"


class Verdict(NamedTuple):
    kind: str
    detail: str
    graphs: str = ""  # of a family that matches


def build(family: str, folder: str) -> Any:
    if family in HYBRIDS:  # their sizes depend on each other
        config = AutoConfig.for_model(family, **TINY | HYBRIDS[family])
    else:
        config = tiny_config(family)
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MAX_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = perturb(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    model.generation_config = GenerationConfig(pad_token_id=0)
    model.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    if not model(PROMPTS[0], use_cache=False).logits.isfinite().any():
        raise ValueError("its logits are not finite")
    return model


def compare(model: Any, folder: str) -> Verdict:
    """Raises if anything differs."""
    with LLM(folder, dtype="float32", threads=1, block_size=4, max_batch_tokens=16) as llm:
        for prompt in PROMPTS:
            options = {"max_new_tokens": NEW_TOKENS, "attention_mask": torch.ones_like(prompt)}
            expected = model.generate(prompt, **options)
            assert llm.generate(prompt, **options).tolist() == expected.tolist(), "other tokens"
    for ranks in (1, 2, 3):
        runner = ThreadRanks(folder, ranks, num_blocks=8192)
        assert_matches(runner, model, tolerance=2e-3)
    replicated = any("replicated" in note for note in runner.blueprint.notes)
    layout = "with attention replicated on every rank" if replicated else "with heads split by rank"
    is_stock = runner.ranks[0].model.runs_foreign_code
    return Verdict(MATCH, layout, try_graphs(model, folder) if is_stock else FUSED)


def try_graphs(model: Any, folder: str) -> str:
    """The simulated GPU stays in this process. Raises if its answers are wrong."""
    install()
    from tests.simulated_cuda.engines import assert_same_answers, checks_of, notes_of, serve

    with serve(folder, dtype="float32", max_batch_tokens=4) as llm:
        assert_same_answers(llm, model, lengths=(6, 2), max_new_tokens=3)
        faults = [*filter(None, checks_of(llm).values()), *gpu.faults]
        assert not faults, faults
        notes = notes_of(llm)
    return f"**Not captured**, as {notes[0].partition(': ')[2]}" if notes else CAPTURED


def judge(family: str, results: Connection) -> None:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            model = build(family, folder)
        except Exception as error:
            return results.send(Verdict(UNBUILT, repr(error)))
        try:
            results.send(compare(model, folder))
        except SetupError as error:
            results.send(Verdict(REFUSED, re.sub(r"^cannot run this \S+ model:? ", "", str(error))))
        except Exception as error:
            results.send(Verdict(WRONG, repr(error)))


def judge_apart(family: str) -> Verdict:
    """In a process of its own, as a family's code may leak, hang or crash."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=judge, args=(family, sender))
    process.start()
    sender.close()
    try:
        verdict: Verdict = receiver.recv() if receiver.poll(TIMEOUT_S) else Verdict(WRONG, "hung")
    except EOFError:
        verdict = Verdict(WRONG, "crashed")
    process.join(5)
    process.kill()
    return verdict


def report(verdicts: dict[str, Verdict]) -> str:
    groups, by_graphs = defaultdict(list), defaultdict(list)
    for family, (verdict, detail, graphs) in sorted(verdicts.items()):
        by_graphs[graphs.partition(", at ")[0]].append(f"`{family}`")
        reason = re.sub(r"its \w+ layers need", "some layers need", re.split(r" \(|\. ", detail)[0])
        groups[verdict, "" if verdict in (UNBUILT, WRONG) else reason].append(f"`{family}`")
    order = [MATCH, REFUSED, UNBUILT, WRONG]
    counts = [sum(verdict.kind == kind for verdict in verdicts.values()) for kind in order]
    paragraphs = [
        "Of the {} causal-LM families in transformers {}, {} match, {} are refused, {} could not "
        "be built tiny and {} are wrong.".format(len(verdicts), transformers.__version__, *counts)
    ]
    for verdict, reason in sorted(groups, key=lambda key: (order.index(key[0]), -len(groups[key]))):
        title = f"**{verdict}**, {reason}" if reason else f"**{verdict}**"
        paragraphs.append(f"{title}: {', '.join(groups[verdict, reason])}.")
    paragraphs.append("Of those that match, these are captured in CUDA graphs, or are not:")
    paragraphs += [f"{t}: {', '.join(by_graphs[t])}." for t in sorted(filter(None, by_graphs))]
    return "\n\n".join(textwrap.fill(text, 100, break_on_hyphens=False) for text in paragraphs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, help="a page whose marked list is to be replaced")
    arguments = parser.parse_args()
    if os.environ.get("TRITON_INTERPRET") != "1":
        parser.error("the simulated GPU needs TRITON_INTERPRET=1")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()

    verdicts = {}
    for family in arguments.families:
        verdict, detail, graphs = verdicts[family] = judge_apart(family)
        print(f"{family:26} {verdict}: {detail[:250]}. {graphs.replace('*', '')}", flush=True)
    print(text := report(verdicts))
    if arguments.write:
        before, _, after = arguments.write.read_text().split(mark := "<!-- families -->")
        arguments.write.write_text(f"{before}{mark}\n{text}\n{mark}{after}")
    sys.exit(any(verdict.kind == WRONG for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
