"""SFT on GSM8K, its held-out loss recomputed in stock transformers, then GRPO from that run."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL

import trueup

HELD_OUT = 48


@torch.no_grad()
def stock_loss(folder, rows):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for row in rows:
        question = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        whole = [*question, {"role": "assistant", "content": row["answer"]}]
        ids = tokenizer.apply_chat_template(whole)["input_ids"][:-1]  # less the closing newline
        reply = ids[len(prompt) :]
        labels = torch.tensor([[-100] * len(prompt) + reply])
        total += model(torch.tensor([ids]), labels=labels).loss.item() * len(reply)
        count += len(reply)
    return total / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_args()
    train, test = options.data / "train.jsonl", options.data / "test.jsonl"
    rows = [json.loads(line) for line in test.read_text(encoding="utf-8").splitlines()[:HELD_OUT]]
    with tempfile.TemporaryDirectory() as scratch:
        sft = trueup.Config(
            method="sft",
            model=MODEL,
            output=f"{scratch}/sft",
            dtype="float32",
            lora=options.lora,
            data={"train": train, "eval": rows},
            train={"steps": 12, "batch_size": 8, "lr": 5e-4 if options.lora else 1e-4},
        )
        tuned = trueup.train(sft)
        before, after = (tuned.metrics[i]["eval/loss"] for i in (0, -1))
        stock = stock_loss(tuned.model, rows)
        grpo = trueup.Config(
            method="grpo",
            model=tuned.output,
            output=f"{scratch}/grpo",
            data={"train": train},
            train={"steps": 2, "batch_size": 4},
            rollout={"max_new_tokens": 160},
            rewards=["math"],
        )
        steps = trueup.train(grpo).metrics
    print(f"held-out loss {before:.4f} -> {after:.6f}; in stock transformers {stock:.6f}")
    for step in steps:
        print({name: step[name] for name in ("step", "reward/mean", "sampler/logprob_gap")})
    if not (after < before and abs(after - stock) < 1e-4):
        sys.exit("The loss did not fall, or stock transformers disagrees.")


if __name__ == "__main__":
    main()
