"""Turns pydantic's findings into sentences that name the setting."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from trueup.errors import suggest


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    known = list(setting_names(root))
    wrong_values: dict[str, list[str]] = {}
    problems = []
    for finding in error.errors():
        location, kind = finding["loc"], finding["type"]
        if kind == "extra_forbidden":
            problems.append(_unknown(location, known))
            continue
        name = _name(location, known)
        if kind == "missing":
            problems.append(f"{name} is required.")
        elif kind == "value_error":
            problems.append(f"{name}: {finding['ctx']['error']}.")
        elif kind == "model_type":
            problems.append(f"{name} is a section, not a value. It has: {_children(name, known)}.")
        else:
            # A setting that takes several types has one finding for each.
            wanted = finding["msg"].removeprefix("Input should be ").split(", unable to")[0]
            wrong_values.setdefault(f"{name} is {finding['input']!r:.80}", []).append(wanted)
    problems += [f"{what}; expected {' or '.join(wants)}." for what, wants in wrong_values.items()]
    return "\n".join(problems)


def setting_names(section: Any, prefix: str = "") -> Iterator[str]:
    """The dotted name of every section and setting below `section`."""
    if isinstance(section, type) and issubclass(section, BaseModel):
        for key, field in section.model_fields.items():
            if not field.exclude:
                yield prefix + key
                yield from setting_names(field.annotation, f"{prefix}{key}.")
    for inner in get_args(section):
        yield from setting_names(inner, prefix)


def _name(location: tuple[int | str, ...], known: list[str]) -> str:
    """The setting at `location`, without list indices and pydantic's labels for types."""
    name = ""
    for part in location:
        longer = f"{name}.{part}".lstrip(".")
        name = longer if longer in known else name
    return name


def _children(section: str, known: list[str]) -> str:
    return ", ".join(name for name in known if name.rpartition(".")[0] == section)


def _unknown(location: tuple[int | str, ...], known: list[str]) -> str:
    section, key = _name(location[:-1], known), str(location[-1])
    name = f"{section}.{key}".lstrip(".")
    key = OTHER_NAMES.get(key.lower(), key.lower())

    def likeness(candidate: str) -> float:
        parent, _, leaf = candidate.rpartition(".")
        return difflib.SequenceMatcher(None, key, leaf).ratio() + 0.1 * (parent == section)

    nearest = max(known, key=likeness)
    if likeness(nearest) >= 0.75:
        return f"{name} is not a setting. Did you mean {nearest}?"
    return f"{name} is not a setting. {suggest(name, _children(section, known).split(', '))}"


# What other trainers call our settings, where spelling alone would not find them.
OTHER_NAMES = {
    "learning_rate": "lr",
    "r": "rank",
    "target_modules": "targets",
    "num_generations": "samples",
    "num_train_epochs": "epochs",
    "max_grad_norm": "clip_norm",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
    "gradient_checkpointing": "activation_checkpointing",
    "model_name_or_path": "model",
}
