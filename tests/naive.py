"""The reference: the stock model, one sequence at a time. It shares no code with trueup."""

from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if Path(folder, "adapter_config.json").exists():
        return AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True, **options).eval()
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def logprobs(model, prompt, completion, temperature=1.0):
    ids = torch.tensor([prompt + completion])
    logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def sft_loss(model, tokenizer_folder, rows, normalize="token"):
    """For ChatML, whose turns close with `<|im_end|>` and a newline that is not trained."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    samples = []
    for messages in (row["messages"] for row in rows):
        turns = []
        for i, message in enumerate(messages):
            if message["role"] == "assistant":
                context = tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True)
                reply = tokenizer.encode(
                    message["content"] + "<|im_end|>", add_special_tokens=False
                )
                turns.append(-logprobs(model, context["input_ids"], reply))
        samples.append(torch.cat(turns))
    return average(samples, normalize)


def grpo_loss(model, rollouts, normalize="token", temperature=1.0, limit=None, **options):
    """`old` and `reference` are models; without `old` the ratio is taken against `model`."""
    old, reference = options.get("old", model), options.get("reference")
    clip = options.get("clip", 0.2)
    rollouts = [line for line in rollouts if line["reward"] is not None]
    samples = []
    for line in rollouts:
        rewards = [other["reward"] for other in rollouts if other["group"] == line["group"]]
        group = torch.tensor(rewards, dtype=torch.float64)
        equal = len(set(rewards)) == 1
        advantage = 0.0 if equal else float((line["reward"] - group.mean()) / (group.std() + 1e-4))
        sequence = line["prompt_ids"], line["completion_ids"], temperature
        now = logprobs(model, *sequence)
        ratio = (now - logprobs(old, *sequence).detach()).exp()
        term = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        if reference:
            gap = logprobs(reference, *sequence).detach() - now
            term = term + options["kl"] * (gap.exp() - gap - 1)
        samples.append(term)
    return average(samples, normalize, limit)


def average(samples, normalize, limit=None):
    if normalize == "sample":
        return torch.stack([sample.mean() for sample in samples]).mean()
    terms = torch.cat(samples)
    return terms.mean() if normalize == "token" else terms.sum() / (len(samples) * limit)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def gradient(model, loss):
    trained = [p for p in model.parameters() if p.requires_grad]
    parts = torch.autograd.grad(loss, trained, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())
