"""LoRA through peft: new adapters, and those of earlier runs."""

import copy
import warnings
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from trueup.config import Config
from trueup.config.sections import Lora
from trueup.errors import UserError, suggest
from trueup.model.source import ModelSource

START, NEW = "start", "new"  # the adapters of a stack
ROUTERS = {"gate", "router"}


def settle_lora(config: Config, source: ModelSource) -> Lora | None:
    """The job's LoRA settings. Those of an adapter that it starts from stand in for defaults."""
    asked, carried = config.lora, adapter_settings(source)
    if carried is None:
        return asked and asked.model_copy(update={"alpha": asked.alpha or 2.0 * asked.rank})
    if asked is None:
        return None if "lora" in config.model_fields_set else carried
    given = asked.model_dump(exclude_unset=True, exclude_none=True)
    rank = given.get("rank", carried.rank)
    return carried.model_copy(update={"alpha": (carried.alpha or 0) * rank / carried.rank} | given)


def adapter_settings(source: ModelSource) -> Lora | None:
    if (saved := source.adapter_config) is None:
        return None
    targets = saved.target_modules
    targets = [targets] if isinstance(targets, str) else sorted(targets)
    return Lora.model_construct(rank=saved.r, alpha=float(saved.lora_alpha), targets=targets)


def adapt(model: Any, source: ModelSource, settings: Lora | None) -> Any:
    """The source's adapter keeps training, unless other settings stack a new one on it."""
    if source.adapter is None:
        return _add_adapter(model, _peft_config(model, settings, source)) if settings else model
    carried = adapter_settings(source)
    assert carried
    new = settings and settings != carried and _peft_config(model, settings, source)
    same = new and (new.r, new.lora_alpha, sorted(new.target_modules)) == (
        carried.rank,
        carried.alpha,
        carried.targets,
    )
    stacked = new and not same
    saved = copy.deepcopy(source.adapter_config)
    if source.is_classifier:  # the head is kept outside peft; see `ScalarModel`
        kept = [name for name in saved.modules_to_save or [] if name not in ("score", "classifier")]
        saved.task_type, saved.modules_to_save = None, kept or None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*unexpected adapter keys: \[[\w.']*score\.weight'\]")
        model = PeftModel.from_pretrained(
            model,
            source.adapter,
            START if stacked else "default",
            is_trainable=True,
            config=saved,
            revision=source.adapter_revision,
        )
    if stacked:
        if saved.use_dora or saved.modules_to_save or isinstance(saved.target_modules, str):
            raise UserError(f"lora: no other adapter can be stacked on {source.name}. Remove lora.")
        model.add_adapter(NEW, new)
        model.base_model.set_adapter([START, NEW])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(NEW in name.split("."))
    return model


def merge(adapted: Any) -> Any:
    model = adapted.get_base_model()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and (type(embedding), type(head)) != (nn.Embedding, nn.Linear):
        # Merging into a matrix that both embeds and predicts would change both jobs.
        if hasattr(embedding, "base_layer") or hasattr(head, "base_layer"):
            getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())
        if head.weight is not embedding.weight:
            model.config.tie_word_embeddings = False
    return adapted.merge_and_unload()


def flatten_stack(model: Any) -> None:
    """Makes the adapter named default the whole model: B1 A1 + B2 A2 is [B1 B2] [A1; A2]."""
    if NEW in model.peft_config:
        model.add_weighted_adapter([START, NEW], [1.0, 1.0], "default", combination_type="cat")


def _add_adapter(model: Any, config: Any) -> Any:
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"lora.targets: {error}") from None


def _peft_config(model: Any, settings: Lora, source: ModelSource) -> Any:
    head = getattr(model, "score", model.get_output_embeddings())
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding)
    }
    targets = set(settings.targets) - {"all-linear"}
    if "all-linear" in settings.targets:
        # Spelled out, because peft's own "all-linear" takes in the routers of MoE models.
        targets |= {
            name.rpartition(".")[2]
            for name, module in layers.items()
            if module is not head and not isinstance(module, nn.Embedding)
        } - ROUTERS
    for target in sorted(targets):
        if not any(name == target or name.endswith(f".{target}") for name in layers):
            choices = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(
                f"lora.targets: the model has no layer {target}. {suggest(target, choices)}"
            )
    return LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=sorted(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type=None if source.base_is_classifier else "CAUSAL_LM",
        revision=source.revision,
    )
