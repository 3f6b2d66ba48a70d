"""Reinforcement learning in a few lines: sample, score, train, update, and again.

A tiny random model is rewarded for writing even token ids. It runs on a CPU in under a minute.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from shoal.worker import LLM

PROMPT, REPLY_TOKENS, SAMPLES, STEPS = [1], 8, 32, 20


def reward(reply: list[int]) -> float:
    return sum(token_id % 2 == 0 for token_id in reply) / len(reply)


def train(llm: LLM, policy: LlamaForCausalLM) -> None:
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    for step in range(STEPS):
        options = {"do_sample": True, "seed": step, "num_return_sequences": SAMPLES}
        result = llm.submit(PROMPT, max_new_tokens=REPLY_TOKENS, **options).result()
        replies = [choice.token_ids for choice in result.choices]
        rewards = torch.tensor([reward(reply) for reply in replies])
        print(f"step {step:2}: reward {rewards.mean():.2f}")

        llm.sleep()  # the trainer now has the memory
        ids = torch.tensor([PROMPT + reply for reply in replies])
        logits = policy(ids).logits[:, -REPLY_TOKENS - 1 : -1]
        logprobs = logits.log_softmax(-1).gather(-1, ids[:, -REPLY_TOKENS:, None]).sum((1, 2))
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        (-advantages * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        llm.update_weights(policy.named_parameters())
        llm.wake()


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=2, eos_token_id=None, **sizes)
    policy = LlamaForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder)
        with LLM(folder, kv_memory="16MiB") as llm:
            train(llm, policy)


if __name__ == "__main__":
    main()
