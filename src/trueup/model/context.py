"""A longer context than the model declares, with RoPE as it is or scaled."""

from typing import Any

from trueup.config.sections import RopeScaling
from trueup.errors import UserError

UNDECLARED_CONTEXT = 2**20  # recurrent and ALiBi models declare no limit
LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def declared_context(config: Any) -> int:
    declared = int(getattr(config, "max_position_embeddings", None) or 0)
    return declared if declared > 0 else UNDECLARED_CONTEXT


def extend_context(config: Any, length: int | None, scaling: RopeScaling | None) -> dict[str, Any]:
    """Changes `config`, and returns the changes."""
    declared, rope = declared_context(config), getattr(config, "rope_parameters", None)
    if length and length < declared:
        raise UserError(
            f"context_length only raises the model's limit, which is {declared} already. "
            "To limit rows, set data.max_length."
        )
    if not rope and (scaling or length not in (None, declared)):
        setting = "rope_scaling" if scaling else "context_length"
        raise UserError(f"{setting}: this model has learned positions for {declared} tokens.")
    changes: dict[str, Any] = {}
    if rope and scaling:
        if "rope_theta" not in rope:
            raise UserError("rope_scaling: this model has a RoPE for each kind of layer.")
        # A model that is scaled already is scaled anew from its first length, not twice.
        original = (
            scaling.original_max_position_embeddings
            or rope.get("original_max_position_embeddings")
            or round(declared / rope.get("factor", 1))
        )
        scaled = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        scaled |= scaling.model_dump(
            exclude_none=True, exclude={"original_max_position_embeddings"}
        )
        if scaling.rope_type != "linear":
            scaled["original_max_position_embeddings"] = original
        changes["rope_parameters"] = scaled | (LLAMA3_BAND if scaling.rope_type == "llama3" else {})
        length = length or round(original * scaling.factor)
    if length not in (None, declared):
        changes["max_position_embeddings"] = length
    config.update(changes)
    return changes
