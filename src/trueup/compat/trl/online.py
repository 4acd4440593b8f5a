"""TRL's trainers that sample: GRPO, RLOO and distillation."""

import math
from typing import Any

from trueup.compat import trainer
from trueup.compat.keys import Keys, chosen
from trueup.compat.plan import Plan
from trueup.compat.trl.tables import REWARDS, WEIGHTS
from trueup.errors import UserError, note, warn

IN_STEPS = ("train.steps", "train.warmup_steps", "checkpoint.every", "eval.every")
ADVANTAGES = {"group": "std", "true": "std", "none": "mean", "false": "mean"}


def add_grpo(plan: Plan) -> None:
    keys, settings = plan.keys, plan.settings
    updates = _add_groups(plan)
    scale = str(keys["scale_rewards"]).lower() if "scale_rewards" in keys else "group"
    settings["grpo.advantage"] = chosen("scale_rewards", scale, ADVANTAGES)
    settings["train.normalize"] = keys.choice("loss_type", WEIGHTS | {"cispo": "token"})
    if keys["loss_type"] == "cispo":
        settings["grpo.loss"] = keys.choice("importance_sampling_level", {"token": "cispo"})
        clips = {"epsilon_high": "grpo.max_ratio"}
    else:
        levels = {"token": "token", "sequence": "sequence"}
        settings["grpo.loss"] = keys.choice("importance_sampling_level", levels)
        clips = {"epsilon": "grpo.clip", "epsilon_high": "grpo.clip_high"}
    if updates > 1:
        settings |= keys.mapped(clips)
    if keys["beta"] and keys["use_bias_correction_kl"]:
        warn(
            "beta: the KL term is that of use_bias_correction_kl false. Its gradient differs from "
            "the corrected one only once the model is far from the reference."
        )


def add_rloo(plan: Plan) -> None:
    """TRL sums a completion's log-probs, where we also divide by the token limit."""
    keys, settings = plan.keys, plan.settings
    if _add_groups(plan) > 1:
        raise UserError(
            "In RLOO, num_iterations, steps_per_generation and generation_batch_size must give one "
            "update a rollout, as trueup has no ratio of whole completions."
        )
    if keys["optim"] == "sgd":
        raise UserError("optim: sgd is not supported in RLOO, as its loss has another scale here.")
    settings |= {"grpo.advantage": "leave_one_out", "train.normalize": "constant"}
    if settings["train.clip_norm"]:
        settings["train.clip_norm"] /= keys["max_completion_length"]
    note("The gradient and its clipping are TRL's over max_completion_length, which AdamW undoes.")
    if keys["beta"]:
        warn("beta: the KL is a term of the loss, where TRL's RLOO takes it from the reward.")


def add_distillation(plan: Plan) -> None:
    keys = plan.keys
    plan.settings |= _sampling(keys) | _teacher(keys)
    plan.settings |= {"distill.on_policy": 1.0, "distill.temperature": keys["temperature"]}


def add_gkd(plan: Plan) -> None:
    """Its temperature is for sampling alone."""
    keys = plan.keys
    plan.settings |= _teacher(keys) | {"distill.on_policy": keys["lmbda"]}
    plan.settings |= {"data.max_length": keys.limit("max_length"), "data.overlong": "truncate"}
    if keys["lmbda"]:
        same = {"temperature": "rollout.temperature", "max_new_tokens": "rollout.max_new_tokens"}
        plan.settings |= keys.mapped(same)
    note("In a conversation trueup trains every assistant turn, where GKD trains the last.")


def _teacher(keys: Keys) -> dict[str, Any]:
    return {"teacher": keys.required("teacher_model_name_or_path"), "distill.beta": keys["beta"]}


def _sampling(keys: Keys) -> dict[str, Any]:
    same = {
        "temperature": "rollout.temperature",
        "top_p": "rollout.top_p",
        "chat_template_kwargs": "chat_template_kwargs",
    }
    settings = keys.mapped(same) | trainer.top_k(keys)
    settings["rollout.max_new_tokens"] = room = keys.count("max_completion_length")
    plays = keys.overrides("tools") or keys.overrides("environment")
    if plays and (calls := keys["max_tool_calling_iterations"]) is not None:
        settings["rollout.max_turns"] = calls + 1
    if not keys["shuffle_dataset"]:
        settings["data.shuffle"] = False
    if limit := keys["max_prompt_length"]:
        settings |= {"data.max_length": limit + room, "data.overlong": "truncate"}
    return settings


def _add_groups(plan: Plan) -> int:
    """Their batch counts completions, and their steps updates. Returns the updates a rollout."""
    keys, settings = plan.keys, plan.settings
    an_update, samples = settings["train.batch_size"], keys.count("num_generations")
    accumulated = keys["gradient_accumulation_steps"]
    completions = keys["generation_batch_size"] or (
        an_update // accumulated * (keys["steps_per_generation"] or accumulated)
    )
    if (completions % samples or completions % an_update) and not keys.overrides(
        "train.batch_size"
    ):
        raise UserError(
            f"A rollout has {completions} completions. That must be a multiple of num_generations, "
            f"which is {samples}, and of the {an_update} in an update (a device's batch, times "
            "gradient_accumulation_steps, times the processes)."
        )
    minibatches, prompts = max(1, completions // an_update), max(1, completions // samples)
    if minibatches > prompts:
        raise UserError(f"An update must hold a whole group: {samples} completions, or more.")
    settings |= _sampling(keys) | {"rollout.samples": samples, "train.batch_size": prompts}
    settings |= {
        "grpo.kl": keys["beta"],
        "grpo.mask_unfinished": keys["mask_truncated_completions"],
    }
    if not keys.overrides("rewards"):
        settings["rewards"] = _rewards(keys)
    if plan.evaluates:  # which samples as training does
        settings["eval.samples"] = keys["num_generations_eval"] or samples
        settings["eval.temperature"] = keys["temperature"]
    if (updates := minibatches * keys.count("num_iterations")) > 1:
        settings |= {"grpo.minibatches": minibatches, "grpo.epochs": keys["num_iterations"]}
        for name in IN_STEPS:
            if isinstance(settings.get(name), int):
                settings[name] = math.ceil(settings[name] / updates)
        note(f"A step is a rollout with its {updates} updates, so counts of steps are divided.")
    return updates


def _rewards(keys: Keys) -> list[dict[str, Any]]:
    model = keys["reward_model_name_or_path"]
    rewards: list[dict[str, Any]] = [{"model": model}] if model else []
    for name in keys["reward_funcs"] or []:
        module, _, function = name.rpartition(".")
        if "/" in name:
            rewards.append({"model": name})
        elif module and module != "trl.rewards":
            rewards.append({"name": f"{module}:{function}"})
        else:
            rewards.append(chosen("reward_funcs", function, REWARDS) | {"label": function})
    if not rewards:
        raise UserError("reward_funcs is required.")
    weights = keys["reward_weights"] or [1.0] * len(rewards)
    if len(weights) != len(rewards):
        raise UserError(f"reward_weights needs a number for each of the {len(rewards)} rewards.")
    return [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]
