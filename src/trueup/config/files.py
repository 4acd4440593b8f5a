"""Settings from a YAML file and `key=value` arguments."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from trueup.config.tree import Config
from trueup.errors import UserError

# Free text: as YAML, "Q: {prompt}" would be a mapping and "Use #### 7" would lose its end.
TEXT_SETTINGS = (
    *("model", "revision", "output", "resume_from", "chat_template"),
    *("data.system", "data.prompt_template", "rollout.stop"),
    *("log.wandb.project", "log.wandb.name", "log.wandb.entity"),
)


class _NoRepeatedKeys(yaml.SafeLoader):
    """YAML keeps the last of two equal keys, which would drop a whole section silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_config(arguments: Sequence[str]) -> Config:
    return Config(**read_settings(arguments))


def read_settings(arguments: Sequence[str], *bases: dict[str, Any]) -> dict[str, Any]:
    """`bases`, then an optional YAML file, then dotted overrides; not yet validated."""
    settings: dict[str, Any] = {}
    layers = [item for base in bases for item in base.items()]
    for index, argument in enumerate(arguments):
        name, equals, text = argument.partition("=")
        if index == 0 and (not equals or os.path.isfile(argument)):  # noqa: PTH113 (Path raises on long text)
            layers += _read_file(Path(argument)).items()
        elif equals and name:
            layers.append((name, _read_value(name, text)))
        else:
            raise UserError(f"Expected key=value, such as train.lr=1e-5, but got {argument!r}.")
    for name, value in layers:
        _assign(settings, str(name).split("."), value)
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _NoRepeatedKeys)
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} should hold settings, one `key: value` a line.")
    return settings


def _read_value(name: str, text: str) -> Any:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_list = name == "rollout.stop" and text.startswith("[")
    if name in TEXT_SETTINGS and not (quoted or is_list or text == "null"):
        return text
    try:
        return yaml.load(text, _NoRepeatedKeys)
    except yaml.YAMLError:
        raise UserError(f"{name}: {text!r} is not a YAML value. Put text in quotes.") from None


def _assign(tree: Any, path: list[str], value: Any) -> None:
    head, *rest = path
    if isinstance(tree, list):
        if not (head.isdigit() and int(head) < len(tree)):
            raise UserError(f"{'.'.join(path)}: expected an index into a list of {len(tree)}.")
        key: int | str = int(head)
        current = tree[int(head)]
    else:
        key, current = head, tree.get(head)
    if rest:
        if not isinstance(current, dict | list):
            # `data.train=x.jsonl data.train.limit=8` keeps the path.
            shorthand = "name" if rest[0] in ("weight", "args", "label") else "path"
            tree[key] = {shorthand: current} if isinstance(current, str) else {}
        _assign(tree[key], rest, value)
    elif isinstance(value, dict):  # merged, and copied so that the caller's stays as it is
        tree[key] = current if isinstance(current, dict) else {}
        for inner, inner_value in value.items():
            _assign(tree[key], [inner], inner_value)
    else:
        tree[key] = value
