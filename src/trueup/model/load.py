"""Builds models from their files. Those under LoRA on the same base share its frozen weights."""

import copy
from typing import Any

import torch
from peft import load_peft_weights
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trueup.config.sections import Lora
from trueup.errors import UserError, note, warn
from trueup.model.fused_lora import fuse_layers
from trueup.model.lora import adapt, adapter_settings, merge
from trueup.model.policy import Policy, ScalarModel
from trueup.model.probe import check_causal, choose_path
from trueup.model.source import ModelSource, loading

SCORE_KEY = "base_model.model.score.weight"  # where peft keeps a classifier's head


class Loader:
    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self.device, self.dtype, self.seed = device, dtype, seed
        self.frozen: dict[tuple[object, ...], Any] = {}

    def policy(self, source: ModelSource, lora: Lora | None, training: bool) -> Policy:
        """When training without `lora`, an adapter is merged and all weights train."""
        in_full = training and lora is None
        torch.manual_seed(self.seed)
        with loading(source.name):
            # What trains is kept in float32, because small updates round away in 16 bits.
            model = (
                load_base(source, torch.float32, self.device) if in_full else self._share(source)
            )
            model = adapt(model, source, lora if training else adapter_settings(source))
        if in_full and source.adapter:
            model = merge(model).requires_grad_()
        for parameter in model.parameters():
            if parameter.requires_grad:  # such as an adapter's modules_to_save
                parameter.data = parameter.data.float()
        fuse_layers(model)
        model.eval()  # for good: this is what turns every kind of dropout off

        policy = Policy(model, self.device, self.dtype)
        check_causal(policy, source.name)
        if reason := choose_path(policy):
            note(f"{source.name} runs one sequence at a time, which is slower, because {reason}.")
        return policy

    def scalar(self, source: ModelSource, lora: Lora | None, training: bool) -> ScalarModel:
        """With the source's head, or a new one if it is a language model."""
        body = self.policy(source, lora, training)
        return ScalarModel.on(body, load_head(source, body.model) if source.is_classifier else None)

    def _share(self, source: ModelSource) -> Any:
        """Modules of its own, for its own adapter, around the one copy of the weights."""
        if source.adapter_extras.keys() - {SCORE_KEY}:  # it changes some of those weights
            return load_base(source, self.dtype, self.device).requires_grad_(False)
        key = (source.base, source.revision, *source.config_changes.items())
        if key not in self.frozen:
            self.frozen[key] = load_base(source, self.dtype, self.device).requires_grad_(False)
        return copy.deepcopy(self.frozen[key], {id(p): p for p in self.frozen[key].parameters()})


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


def load_head(source: ModelSource, model: Any) -> torch.Tensor:
    weight = getattr(getattr(model, "score", None), "weight", None)
    if source.adapter:
        saved = load_peft_weights(source.adapter, "cpu", revision=source.adapter_revision)
        weight = saved.get(SCORE_KEY, weight)
    if not isinstance(weight, torch.Tensor) or len(weight) != 1:
        raise UserError(f"model: {source.name} is not a decoder with one label, named score.")
    return weight


def load_base(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    if getattr(source.config, "quantization_config", None):
        raise UserError(f"model: {source.base} is quantized. Use its unquantized weights.")
    kind = AutoModelForSequenceClassification if source.base_is_classifier else AutoModelForCausalLM
    model, report = kind.from_pretrained(
        source.base,
        revision=source.revision,
        config=copy.deepcopy(source.config),
        dtype=dtype,
        device_map=device,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"model: {source.base} lacks {len(missing)} of its weights, such as {missing[0]}."
        )
    if source.carried_embeddings:
        rows = next(iter(source.carried_embeddings.values()))[0]
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model
