"""Builds the policy from a model's files."""

from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from trueup.config import Config
from trueup.errors import UserError, note, warn
from trueup.model import lora
from trueup.model.policy import Policy
from trueup.model.probe import choose_path
from trueup.model.source import ModelSource, loading


def load_policy(
    source: ModelSource, config: Config, device: torch.device, training: bool = True
) -> Policy:
    dtype = getattr(torch, config.dtype)
    # What trains is kept in float32, because small updates round away in 16 bits.
    stored = torch.float32 if training and config.lora is None else dtype
    with loading(config.model):
        model = _load_base(source, stored, device)
        if source.adapter:
            model = PeftModel.from_pretrained(
                model, source.adapter, revision=config.revision, is_trainable=True
            )
    if source.adapter and config.lora is None:
        model = model.merge_and_unload().requires_grad_()
    elif config.lora and training and not source.adapter:
        torch.manual_seed(config.seed)
        model = lora.add_adapter(model, config.lora, source.revision)
    lora.fuse_layers(model)
    model.eval()  # for good: this is what turns every kind of dropout off

    policy = Policy(model, device, dtype)
    if reason := choose_path(policy):
        note(f"Running one sequence at a time, which is slower, because {reason}.")
    return policy


def warn_if_cannot_stop(policy: Policy, end_of_turn: int, token: str) -> None:
    """Base models often leave their chat tokens untrained, and LoRA leaves the head frozen."""
    head = policy.model.get_output_embeddings()
    if any(parameter.requires_grad for parameter in head.parameters()):
        return
    rows = head.weight.detach()
    distances = torch.cat([(part - rows[end_of_turn]).norm(dim=1) for part in rows.split(8192)])
    typical = rows.norm(dim=1).float().median()
    has_twin = (distances < 0.02 * typical).sum() > 1
    if has_twin or rows[end_of_turn].norm() < 0.02 * typical:
        warn(
            f"The end-of-turn token {token} looks untrained in this model, and LoRA does not train "
            "its row, so replies may never stop. Start from an instruct model, or train in full."
        )


def _load_base(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    if getattr(source.config, "quantization_config", None):
        raise UserError(f"model: {source.base} is quantized. Use its unquantized weights.")
    model, report = AutoModelForCausalLM.from_pretrained(
        source.base,
        revision=source.revision,
        config=source.config,
        dtype=dtype,
        device_map=device,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"model: {source.base} lacks {len(missing)} of a language model's weights, "
            f"such as {missing[0]}."
        )
    return model
