"""SFT, a reward model and PPO under LoRA: on PandaLM's labelled pairs, or on planted ones."""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
from workloads import MODEL

import trueup

TOKENIZER = AutoTokenizer.from_pretrained(MODEL)
MAX_PAIR_TOKENS = 160  # of a prompt and its longer reply; keeps this to minutes on a CPU
# Each word is one token, so that the two replies of a planted pair have the same length.
CHEERFUL = ["lovely", "bright", "pleasant", "beautiful", "friendly", "charming", "wonderful"]
GLOOMY = ["awful", "dull", "ugly", "dirty", "boring", "terrible", "miserable"]
OWNERS = ["your", "the old", "the new", "our", "that small", "the nearest", "her", "his"]
PLACES = "town park hotel school beach market garden station library kitchen office farm street"


def chain(folder, sft_rows, pairs, held_out, prompts, ppo):
    """Returns the three runs."""

    def train(method, model, **settings):
        config = trueup.Config(method=method, model=model, output=f"{folder}/{method}", **settings)
        return trueup.train(config)

    fast = {"batch_size": 8, "lr": 3e-4}
    sft = train("sft", MODEL, lora=True, data={"train": sft_rows}, train=fast)
    reward = train("reward", sft.output, data={"train": pairs, "eval": held_out}, train=fast)
    return (
        sft,
        reward,
        train("ppo", sft.output, data=prompts, rewards={"model": reward.output}, **ppo),
    )


def read_pandalm(path):
    """The pairs on which two of the three people chose the same reply."""
    pairs = []
    for row in json.loads(path.read_text(encoding="utf-8")):
        ((choice, votes),) = Counter(row[f"annotator{n}"] for n in (1, 2, 3)).most_common(1)
        replies = [row["response1"], row["response2"]][:: 1 if choice == 1 else -1]
        if choice and votes > 1 and all(isinstance(r, str) and r.strip() for r in replies):
            prompt = f"{row['instruction']}\n{row['input']}".strip()
            if max(len(TOKENIZER.encode(prompt + reply)) for reply in replies) <= MAX_PAIR_TOKENS:
                pairs.append({"prompt": prompt, "chosen": replies[0], "rejected": replies[1]})
    return pairs


def labelled(path, folder):
    pairs = read_pandalm(path)
    prompts = sorted({pair["prompt"] for pair in pairs})
    unseen = sorted(random.Random(0).sample(prompts, len(prompts) // 4))
    held_out = [pair for pair in pairs if pair["prompt"] in unseen]
    seen = [pair for pair in pairs if pair["prompt"] not in unseen]
    best = {pair["prompt"]: pair["chosen"] for pair in seen}
    sft_rows = [{"prompt": prompt, "completion": reply} for prompt, reply in best.items()][:48]
    asked = {"train": [{"prompt": p} for p in best], "eval": [{"prompt": p} for p in unseen]}
    ppo = {
        "train": {"steps": 8, "batch_size": 8, "lr": 1e-4},
        "rollout": {"max_new_tokens": 32},
        "eval": {"temperature": 1},
    }
    _, reward, tuned = chain(folder, sft_rows, seen, held_out, asked, ppo)
    gaps = [len(pair["chosen"]) - len(pair["rejected"]) for pair in held_out]
    longer = statistics.fmean(0.5 if gap == 0 else gap > 0 for gap in gaps)
    print(f"{len(seen)} pairs trained; {len(held_out)} held out, of {len(unseen)} unseen prompts")
    print(f"reward model {reward.metrics[-1]['eval/accuracy']:.1%}, longer reply {longer:.1%}")
    before, after = (tuned.metrics[i]["eval/reward/mean"] for i in (0, -1))
    print(f"PPO's held-out reward {before:.2f} -> {after:.2f}")


def cheerful_share(folder, places):
    """Sampled by stock peft and counted from the word lists, so no part of trueup judges it."""
    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chats = [[{"role": "user", "content": f"Describe {place}."}] for place in places] * 3
    TOKENIZER.padding_side = "left"
    inputs = TOKENIZER.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=10)
    replies = TOKENIZER.batch_decode(ids[:, inputs["input_ids"].shape[1] :], True)
    print(replies[:4])
    found = [set(re.findall(r"\w+", reply)) for reply in replies]
    return statistics.fmean(bool(w & set(CHEERFUL)) and not w & set(GLOOMY) for w in found)


def planted(folder):
    assert all(len(TOKENIZER.encode(f" {word}")) == 1 for word in CHEERFUL + GLOOMY)
    rng = random.Random(0)

    def pairs_about(nouns):
        def reply(words):
            return "It is {} and {}.".format(*rng.sample(words, 2))

        places = [" ".join(words) for words in product(OWNERS, nouns)]
        return places, [
            {"prompt": f"Describe {place}.", "chosen": reply(CHEERFUL), "rejected": reply(GLOOMY)}
            for place in places * 2
        ]

    (_, seen), (unseen, held_out) = pairs_about(PLACES.split()[3:]), pairs_about(PLACES.split()[:3])
    sft_rows = [
        {"prompt": pair["prompt"], "completion": pair[rng.choice(["chosen", "rejected"])]}
        for pair in seen
    ]
    asked = {"train": [{"prompt": pair["prompt"]} for pair in seen]}
    ppo = {"train": {"steps": 12, "batch_size": 16, "lr": 1e-4}, "rollout": {"max_new_tokens": 10}}
    sft, reward, tuned = chain(folder, sft_rows, seen, held_out, asked, ppo)
    accuracy = reward.metrics[-1]["eval/accuracy"]
    before, after = (cheerful_share(run.model, unseen) for run in (sft, tuned))
    print(f"reward model {accuracy:.1%} on {len(held_out)} held-out pairs")
    print(f"cheerful replies {before:.1%} after SFT -> {after:.1%} after PPO")
    if accuracy <= 0.9 or after <= before + 0.1:
        sys.exit("The planted preference was not learned.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pandalm", type=Path, nargs="?", help="testset-v1.json; else planted pairs")
    path = parser.parse_args().pandalm
    with tempfile.TemporaryDirectory() as scratch:
        labelled(path, scratch) if path else planted(scratch)
