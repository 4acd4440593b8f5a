"""What a new adapter trains: `lora.targets`, spelled out for peft."""

from typing import Any

from peft import LoraConfig
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from trueup.config.sections import Lora
from trueup.errors import UserError, note, suggest
from trueup.model.source import ModelSource

ROUTERS = {"gate", "router", "shared_expert_gate"}
# transformers stacks all experts' matrices in two parameters. These are the names of their parts.
EXPERT_PARTS = {
    "gate_up_proj": {"gate_up_proj", "gate_proj", "up_proj", "w1", "w3"},
    "up_proj": {"up_proj"},
    "down_proj": {"down_proj", "w2"},
}


def peft_config(model: Any, settings: Lora, source: ModelSource) -> Any:
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding)
    }
    stacks = _expert_stacks(model)
    modules: set[str] = set()
    experts: set[str] = set()
    for target in sorted(_spelled_out(settings.targets, model, layers, source)):
        parts = {stack for stack in stacks if target in (stack, "experts", *stacks[stack])}
        experts |= parts
        if any(name == target or name.endswith(f".{target}") for name in layers):
            modules.add(target)
        elif not parts:
            choices = sorted({name.rpartition(".")[2] for name in layers} | stacks.keys())
            raise UserError(
                f"lora.targets: the model has no layer {target}. {suggest(target, choices)}"
            )
    targeted = [name for name in layers if f".{name}".endswith(tuple(f".{m}" for m in modules))]
    lost = _garbled_on_loading(model, targeted)
    if lost and not model.get_input_embeddings().weight.is_meta:  # once, and not for a sketch
        note(f"{len(lost)} layers, such as {lost[0]}, get no LoRA: peft could not load it back.")
    return LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=sorted(modules),
        exclude_modules=lost or None,
        target_parameters=sorted(experts) or None,
        trainable_token_indices=_token_rows(model, source.trained_rows, modules),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type=None if source.base_is_classifier else "CAUSAL_LM",
        revision=source.revision,
    )


def targets_of(config: Any) -> list[str]:
    """The reverse. peft adds other spellings of the experts' parameters, which are left out."""
    modules = config.target_modules
    modules = [modules] if isinstance(modules, str) else list(modules or ())
    stacks = {f"experts.{name.rpartition('.')[2]}" for name in config.target_parameters or ()}
    return sorted([*modules, *stacks])


def name_of_head(model: Any) -> str | None:
    return _name_of(model, model.get_output_embeddings())


def under_token_rows(end: Any) -> Any:
    """The embedding or the head itself, where peft has wrapped it to train some of its rows."""
    return end.original_module if hasattr(end, "token_adapter") else end


def _spelled_out(
    targets: list[str], model: Any, layers: dict[str, nn.Module], source: ModelSource
) -> set[str]:
    spelled = {name for target in targets for name in source.layer_aliases.get(target, [target])}
    if "all-linear" not in spelled:
        return spelled
    # Not left to peft, whose own "all-linear" takes in the routers.
    head = getattr(model, "score", model.get_output_embeddings())
    linear = {
        _last_name(name)
        for name, module in layers.items()
        if module is not head
        and not isinstance(module, nn.Embedding)
        and "Grouped" not in type(module).__name__  # no plain product, whatever its class says
        and not ROUTERS & {*name.split(".")}
    }
    if any(
        "mamba" in f"{n} {type(module).__name__}".lower() for n, module in model.named_modules()
    ):
        linear -= {"out_proj", "x_proj", "dt_proj"}  # fused kernels read these weights directly
    return (spelled - {"all-linear"}) | linear | _expert_stacks(model).keys()


def _garbled_on_loading(model: Any, layers: list[str]) -> list[str]:
    """A rule for a family's older names may take the dot in its pattern for a letter."""
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    return [name for name in layers if ".." in rename_source_key(f"{name}.weight", rules, [])[0]]


def _last_name(name: str) -> str:
    """With its parent where it is only a number, which would match whole layers too."""
    parts = name.split(".")
    return ".".join(parts[-2:]) if parts[-1].isdigit() else parts[-1]


def _expert_stacks(model: Any) -> dict[str, set[str]]:
    """Each, with the names that select it."""
    names = {".".join(n.split(".")[-2:]) for n, p in model.named_parameters() if p.ndim == 3}
    return {f"experts.{s}": parts for s, parts in EXPERT_PARTS.items() if f"experts.{s}" in names}


def _token_rows(model: Any, rows: list[int], targets: set[str]) -> dict[str, list[int]] | None:
    if not rows:
        return None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [str(_name_of(model, end)) for end in (embedding, head) if end is not None]
    if both := {_last_name(name) for name in ends} & targets:
        raise UserError(f"lora.targets: special_tokens trains rows of {min(both)}. Remove it here.")
    is_tied = head is not None and head.weight is embedding.weight  # then peft ties the rows too
    return dict.fromkeys(ends[:1] if is_tied else ends, rows)


def _name_of(model: Any, module: nn.Module | None) -> str | None:
    return next((name for name, found in model.named_modules() if found is module), None)
