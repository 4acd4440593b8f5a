"""Checks and times the CUDA path on a random model shaped like Qwen2.5-7B, with no network."""

import argparse
import json
import random
import sys
import tempfile
from dataclasses import dataclass
from string import ascii_letters

import torch
import workloads as w
from matrix_rate import clock, matrix_rate, operations
from memory_estimate import afresh, by_chance
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

import trueup
from trueup.device import pick_device

STEPS, SAMPLES = 4, 8
MOST_GRADIENT_ERROR, LEAST_SHARE, MOST_LONG_GB, LEAST_TIMES_GENERATE = 0.05, 0.5, 80, 5


@dataclass
class Sizes:
    hidden: int = 3584
    intermediate: int = 18944
    layers: int = 28
    heads: int = 28
    key_heads: int = 4
    vocabulary: int = 152064
    row: int = 1024  # tokens of the longest; half of each row is the prompt
    long_row: int = 32768
    rows: int = 32
    new_tokens: int = 256
    model: str = ""


SMALL = Sizes(256, 704, 2, 2, 1, 2048, row=96, long_row=1024, rows=8, new_tokens=16)


def save_model(sizes):
    config = Qwen2Config(
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        vocab_size=sizes.vocabulary,
        eos_token_id=0,
    )
    with pick_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sizes.model)
    names = ["<|endoftext|>", *ascii_letters]  # with no merges, each letter is a token
    names += [f"w{n}" for n in range(len(names), sizes.vocabulary)]
    Qwen2Tokenizer({name: n for n, name in enumerate(names)}, []).save_pretrained(sizes.model)


def sequences(sizes, count, shortest, longest):
    draw = random.Random(0)
    lengths = [draw.randint(shortest, longest) for _ in range(count)]
    return [draw.choices(range(2, sizes.vocabulary), k=length) for length in lengths]


def labelled(ids):
    return {"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]}


def sft_rows(sizes):
    return list(map(labelled, sequences(sizes, STEPS * sizes.rows, sizes.row // 4, sizes.row)))


def padded(rows, device):
    def column(name, filler):
        tensors = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, filler).to(device)

    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}


def train(sizes, rows, output, method="sft", lora=True, **settings):
    data = {"train": rows, "shuffle": False, "max_length": sizes.long_row}
    job = {"method": method, "model": sizes.model, "output": output, "dtype": "bfloat16"}
    layout = {"parallel": {"processes": 1}, "checkpoint": {"every": None}}
    return trueup.train(trueup.Config(**job, **layout, lora=lora, data=data, **settings))


def stock(sizes):
    model = AutoModelForCausalLM.from_pretrained(sizes.model, device_map=pick_device())
    lora = LoraConfig(r=w.LORA_RANK, lora_alpha=w.LORA_ALPHA, target_modules="all-linear")
    return get_peft_model(model, lora)


def gradient(sizes):
    """One compiled step of SGD in bfloat16, against the stock model's gradient in float32."""
    rows, plain = sft_rows(sizes)[: sizes.rows], {"optimizer": "sgd", "lr": 1, "clip_norm": None}
    before = AutoModelForCausalLM.from_pretrained(sizes.model, dtype=torch.float32)
    before(**padded(rows, "cpu")).loss.backward()
    with tempfile.TemporaryDirectory() as output:
        plan = plain | {"steps": 1, "batch_size": len(rows), "compile": True}
        result = train(sizes, rows, output, lora=None, train=plan)
        after = AutoModelForCausalLM.from_pretrained(result.model)
        kernel = json.loads((result.output / "environment.json").read_text())["attention_kernel"]
    pairs = list(zip(before.parameters(), after.parameters(), strict=True))
    errors = torch.stack([(old - new - old.grad).norm() for old, new in pairs])
    error = (errors.norm() / torch.stack([old.grad.norm() for old, _ in pairs]).norm()).item()
    print(f"gradient: {error:.1e} from float32, with the {kernel} kernel")
    return error < MOST_GRADIENT_ERROR


def our_sft(sizes):
    with tempfile.TemporaryDirectory() as output:
        plan = {"steps": STEPS, "batch_size": sizes.rows, "compile": True}
        steps = train(sizes, sft_rows(sizes), output, train=plan).metrics
    return sum(step["timing/all"] for step in steps[1:])


def stock_sft(sizes, micro_batch=4):
    model, rows, device, ends = stock(sizes), sft_rows(sizes), pick_device(), []
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    for step in range(0, len(rows), sizes.rows):
        for start in range(step, step + sizes.rows, micro_batch):
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(**padded(rows[start : start + micro_batch], device)).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(clock())
    return ends[-1] - ends[0]


def peak_rate(_):
    return matrix_rate(pick_device(), torch.bfloat16)


def sft(sizes):
    ours, theirs, peak = (afresh(part, sizes) for part in (our_sft, stock_sft, peak_rate))
    tokens = sum(len(row["input_ids"]) for row in sft_rows(sizes)[sizes.rows :])
    share = operations(AutoConfig.from_pretrained(sizes.model), tokens, tokens / 2, 2) / ours / peak
    print(f"sft: {tokens / ours:,.0f} tokens/s, {share:.0%} of {peak / 1e12:.1f} TFLOP/s")
    print(f"sft: {tokens / theirs:,.0f} tokens/s in transformers with peft")
    return share >= LEAST_SHARE


def long_row(sizes):
    rows = [labelled(ids) for ids in sequences(sizes, 1, sizes.long_row, sizes.long_row)]
    with tempfile.TemporaryDirectory() as output:
        (step,) = train(sizes, rows, output, train={"steps": 1, "batch_size": 1}).metrics
    peak = (
        torch.accelerator.max_memory_reserved() / 2**30 if torch.accelerator.is_available() else 0
    )
    print(f"long row: {step['tokens']:,} tokens in {step['timing/all']:.1f} s and {peak:.1f} GB")
    return peak <= MOST_LONG_GB


def prompts(sizes):
    return sequences(sizes, sizes.rows // 2, sizes.row // 4, sizes.row // 4)


def our_sampling(sizes):
    rows = [{"prompt": "".join(ascii_letters[n % 52] for n in ids)} for ids in prompts(sizes)]
    rollout = {"samples": SAMPLES, "max_new_tokens": sizes.new_tokens}
    plan = {"steps": 2, "batch_size": len(rows), "compile": True}
    with tempfile.TemporaryDirectory() as output:
        result = train(
            sizes, rows, output, "grpo", rollout=rollout, rewards=[by_chance], train=plan
        )
    step = result.metrics[1]
    print(f"sampling: sampler/logprob_gap {step['sampler/logprob_gap']:.3f}")
    return step["response_length/mean"] * len(rows) * SAMPLES / step["timing/gen"]


def stock_sampling(sizes):
    model, ids = stock(sizes), torch.tensor(prompts(sizes), device=pick_device())
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLES, "pad_token_id": 0}
    for count in (2, sizes.new_tokens):  # the first warms up
        started = clock()
        model.generate(input_ids=ids, min_new_tokens=count, max_new_tokens=count, **options)
    return len(ids) * SAMPLES * count / (clock() - started)


def sampling(sizes):
    ours, theirs = (afresh(part, sizes) for part in (our_sampling, stock_sampling))
    print(f"sampling: {ours:,.0f} tokens/s, {ours / theirs:.1f} times generate")
    return ours >= LEAST_TIMES_GENERATE * theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tries this script, on any device")
    sizes = SMALL if parser.parse_args().small else Sizes()
    with tempfile.TemporaryDirectory() as folder:  # 15 GB
        SMALL.model, sizes.model = f"{folder}/small", f"{folder}/model"
        for each in (SMALL, sizes):
            afresh(save_model, each)
        passed = {"gradient": afresh(gradient, SMALL), "sft": sft(sizes)}
        passed |= {"long row": afresh(long_row, sizes), "sampling": sampling(sizes)}
    if missed := [name for name in passed if not passed[name]]:
        sys.exit(f"Short of the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
