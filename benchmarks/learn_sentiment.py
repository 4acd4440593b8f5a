"""PPO makes distilgpt2 continue film reviews positively, rewarded by a sentiment classifier."""

import math
import random
import statistics
import sys
import tempfile
from itertools import product

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import trueup

POLICY, JUDGE = "distilbert/distilgpt2", "openai-community/gpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KL_TARGET, NEW_TOKENS, REQUIRED_GAIN = 6.0, 20, 0.25
SUBJECTS = "movie film plot acting script ending director cast story show sequel music dialogue"
FRAMES = [
    "The {} was",
    "I thought the {}",
    "Honestly, this {}",
    "My friend said that the {}",
    "After an hour, the {}",
    "Critics say the {} is",
    "What can I say about the {}? It",
    "In the end, the {}",
]


@torch.no_grad()
def measure(folder, openings):
    """By stock transformers: the share of positive continuations, and how they read to GPT-2."""
    tokenizer = AutoTokenizer.from_pretrained(POLICY)
    model, judge = (AutoModelForCausalLM.from_pretrained(name) for name in (folder, JUDGE))
    torch.manual_seed(0)
    texts, losses = [], []
    for opening in openings:
        prompt = tokenizer([opening] * 6, return_tensors="pt")
        start, end = prompt["input_ids"].shape[1], tokenizer.eos_token_id
        ids = model.generate(
            **prompt, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=end
        )
        labels = ids.masked_fill((ids == end) | (torch.arange(ids.shape[1]) < start), -100)
        losses.append(judge(ids, labels=labels).loss.item())
        texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
    verdicts = pipeline("text-classification", CLASSIFIER)(texts, batch_size=32)
    positive = statistics.fmean(verdict["label"] == "POSITIVE" for verdict in verdicts)
    perplexity = math.exp(statistics.fmean(losses))
    words = len({word for text in texts for word in text.lower().split()})
    print(f"{positive:.1%} of {len(texts)} positive; perplexity {perplexity:.0f}; {words} words")
    print(*map(repr, random.Random(0).sample(texts, 6)), sep="\n")
    return positive


def main():
    held_out, seen = (
        [frame.format(subject) for frame, subject in product(FRAMES, subjects)]
        for subjects in (SUBJECTS.split()[:4], SUBJECTS.split()[4:])
    )
    with tempfile.TemporaryDirectory() as output:
        config = trueup.Config(
            method="ppo",
            model=POLICY,
            output=output,
            lora=True,
            data={"train": [{"prompt": opening} for opening in seen]},
            train={"steps": 80, "batch_size": 24, "lr": 3e-4, "schedule": "constant"},
            rollout={"max_new_tokens": NEW_TOKENS},
            rewards={"model": CLASSIFIER},
            ppo={"kl": 0.7, "kl_target": KL_TARGET, "kl_horizon": 240},
        )
        result = trueup.train(config)
        before, after = (measure(folder, held_out) for folder in (POLICY, result.model))
    for start in range(0, len(result.metrics), 10):
        steps = result.metrics[start : start + 10]
        kl, weight = (statistics.fmean(s[k] for s in steps) for k in ("ppo/kl", "ppo/kl_weight"))
        print(f"steps {start + 1} to {start + 10}: KL {kl:.2f}, its weight {weight:.2f}")
    kl = statistics.fmean(step["ppo/kl"] for step in result.metrics[-20:])
    if after - before < REQUIRED_GAIN or abs(kl / KL_TARGET - 1) > 0.3:
        sys.exit("The gain is too small, or the KL is far from its target.")


if __name__ == "__main__":
    main()
