"""What happens to rows that are too long: nothing, unless the user asked for it."""

from dataclasses import replace

from trueup.config import Config
from trueup.errors import UserError, warn
from trueup.records import Group


def length_of(group: Group, config: Config) -> int:
    """Its longest sequence. In RL that counts the longest reply that may be sampled."""
    if config.is_rl:
        return len(group.prompt) + config.rollout.max_new_tokens
    return len(group.prompt) + max(len(completion.ids) for completion in group.completions)


def settle_max_length(config: Config, context_length: int) -> int:
    limit = config.data.max_length or context_length
    if limit > context_length:
        raise UserError(
            f"data.max_length is {limit}, but the model declares {context_length} positions. "
            f"Lower it, or set context_length={limit}."
        )
    if config.is_rl and config.rollout.max_new_tokens >= limit:
        raise UserError(
            f"rollout.max_new_tokens is {config.rollout.max_new_tokens}, which leaves no room for "
            f"a prompt in the {limit} tokens of data.max_length."
        )
    return limit


def fit_lengths(
    groups: list[Group], setting: str, config: Config, context_length: int
) -> list[Group]:
    limit = settle_max_length(config, context_length)
    overlong = [group for group in groups if length_of(group, config) > limit]
    if not overlong:
        return groups
    counted = " with rollout.max_new_tokens" if config.is_rl else ""
    summary = f"{setting}: {len(overlong)} of {len(groups)} rows are over {limit} tokens{counted}"
    if config.data.overlong == "error":
        longest = max(overlong, key=lambda group: length_of(group, config))
        length = length_of(longest, config)
        limiter = "data.max_length" if length <= context_length else "context_length"
        raise UserError(
            f"{summary}, the limit of data.max_length. The longest has {length} "
            f"({longest.row and longest.row.origin}). "
            f"Set data.overlong to drop or truncate, or raise {limiter}."
        )

    if config.data.overlong == "drop":
        kept = [group for group in groups if length_of(group, config) <= limit]
        outcome = "were dropped"
    else:
        cut = (_truncate(group, limit, config) for group in groups)
        kept = [group for group in cut if config.is_rl or group.completions]
        outcome = "were truncated"
        if lost := len(groups) - len(kept):
            outcome += f"; {lost} of them had no target left and were dropped"
    if not kept:
        raise UserError(f"{summary} and {outcome}. That leaves nothing: raise data.max_length.")
    warn(f"{summary} and {outcome}.")
    return kept


def _truncate(group: Group, limit: int, config: Config) -> Group:
    if config.is_rl:  # a prompt keeps its end, which asks for the reply
        return replace(group, prompt=group.prompt[config.rollout.max_new_tokens - limit :])
    room = max(0, limit - len(group.prompt))
    cut = [
        replace(c, ids=c.ids[:room], trained=c.trained and c.trained[:room])
        for c in group.completions
    ]
    kept = [completion for completion in cut if completion.ids and completion.targets]
    lost_a_side = config.method != "sft" and len(kept) < len(cut)
    return replace(group, completions=[] if lost_a_side else kept)
