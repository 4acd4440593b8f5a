"""Settings from a YAML file and `key=value` arguments."""

import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from trueup.config.data import Source
from trueup.config.sections import Best, Reward
from trueup.config.tree import Config
from trueup.errors import UserError
from trueup.methods import FOR_PROMPTS, FOR_REPLIES

# Free text: as YAML, "Q: {prompt}" would be a mapping and "Use #### 7" would lose its end.
TEXT_SETTINGS = (
    *("model", "teacher", "revision", "output", "resume_from", "chat_template"),
    *("data.system", "data.prompt_template", "rollout.stop"),
    *("log.wandb.project", "log.wandb.name", "log.wandb.entity", "log.wandb.group"),
    *("log.mlflow.experiment", "log.mlflow.name", "log.swanlab.project", "log.swanlab.name"),
)
EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
MOST_VALUES, MOST_LEVELS = 10**6, 64  # with every alias written out
NAMES = ("model", "teacher", "revision", "output", "path", "name", "label", "project")
# A run's model has these in it.
OF_THE_START = ("revision", "chat_template", "special_tokens", "context_length", "rope_scaling")
OF_THE_MACHINE = (
    *("train.tokens_per_pack", "rollout.kv_memory_gb", "rollout.engine", "rollout.servers"),
    *("rollout.ahead", "rollout.timeout", "rollout.retries", "rollout.sync_folder"),
)
SWITCHES = ("lora", "wandb", "mlflow", "swanlab")
# The sections for which a text may stand, and the key that it is the value of.
SHORTHANDS = {"rewards": "name", "best": "metric", "train": "path", "eval": "path"}
BESIDE_A_SHORTHAND = {*Reward.model_fields, *Best.model_fields, *Source.model_fields}
OF_THE_ROWS = ("data.train", "data.holdout", "data.limit", "data.overlong")
# Where a run has none, another model keeps those that it was trained with.
OF_THE_PROMPTS = (
    *("data.system", "data.prompt_template", "chat_template_kwargs"),
    *("rollout.stop", "vision.max_pixels"),
)


class BoundedYaml(yaml.SafeLoader):
    """YAML within limits, in which `1e-3` is a number, as it is from version 1.2."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        self.depth += 1
        if self.depth > MOST_LEVELS:
            raise _problem(f"it is nested deeper than the limit of {MOST_LEVELS} levels", mark)
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not is_alias:
            inner = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = chain(*inner) if isinstance(node, yaml.MappingNode) else inner
            node.values = 1 + sum(part.values for part in parts)
        if getattr(node, "values", math.inf) > MOST_VALUES:  # it has none while it holds itself
            raise _problem(f"its aliases stand for over the limit of {MOST_VALUES:,} values", mark)
        return node


class _Dumper(yaml.SafeDumper):
    """It quotes the text that `BoundedYaml` would take for a number."""


for _kind in (BoundedYaml, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, "-+.0123456789")


class _NoRepeatedKeys(BoundedYaml):
    """YAML keeps the last of two equal keys, which would drop a whole section silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:
                raise _problem(f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
            if str(key.value).rpartition(".")[2] in NAMES and value.tag.endswith("float"):
                value.tag = "tag:yaml.org,2002:str"  # a run named 1e-4 or 1.10 keeps its spelling
        return super().construct_mapping(node, deep)


def _problem(text: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(None, None, text, mark)


def load_config(arguments: Sequence[str]) -> Config:
    return Config(**read_settings(arguments))


def read_settings(arguments: Sequence[str], *bases: dict[str, Any]) -> dict[str, Any]:
    """`bases`, then each YAML file, then dotted overrides; not yet validated."""
    settings: dict[str, Any] = {}
    layers, overrides = [item for base in bases for item in base.items()], []
    for index, argument in enumerate(arguments):
        name, equals, text = argument.partition("=")
        if _is_file_of_settings(argument) or not (index or equals):
            layers += read_yaml(Path(argument)).items()
        elif equals and name:
            overrides.append((name, _read_value(name, text)))
        else:
            raise UserError(f"Expected key=value, such as train.lr=1e-5, but got {argument!r}.")
    for name, value in layers + overrides:
        _assign(settings, str(name).split("."), value)
    return settings


def _is_file_of_settings(argument: str) -> bool:
    is_named_so = "=" not in argument and argument.lower().endswith((".yaml", ".yml"))
    return is_named_so or os.path.isfile(argument)  # noqa: PTH113 (Path raises on long text)


def read_yaml(path: Path, parse: Callable[[bytes], Any] | None = None) -> dict[str, Any]:
    try:
        settings = (parse or partial(yaml.load, Loader=_NoRepeatedKeys))(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}.") from None
    except ValueError as error:  # such as a date that does not exist
        raise UserError(f"{path}: {error}. Put text in quotes.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} should hold settings, one `key: value` a line.")
    return settings


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def leaves(tree: Any, name: str = "") -> dict[str, Any]:
    """The values that are set, by dotted name."""
    if isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {} if tree in (None, []) else {name: tree}
    parts = (leaves(value, f"{name}.{key}".lstrip(".")) for key, value in tree.items())
    return {dotted: value for part in parts for dotted, value in part.items()}


def _read_value(name: str, text: str) -> Any:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_list = name == "rollout.stop" and text.startswith("[")
    is_text = name in TEXT_SETTINGS or name.endswith(".args.pattern")
    if is_text and not (quoted or is_list or text == "null"):
        return text
    try:
        return yaml.load(text, _NoRepeatedKeys)
    except (ValueError, yaml.YAMLError):
        raise UserError(f"{name}: {text!r:.200} is not a YAML value. Put text in quotes.") from None


def _assign(tree: Any, path: list[str], value: Any, section: str = "") -> None:
    """A text that stands for a section's main key, and `true`, leave its other keys as they are."""
    head, *rest = path
    section = section if isinstance(tree, list) else head
    shorthand = SHORTHANDS.get(section, "path")
    if isinstance(tree, list):
        if not (head.isdigit() and int(head) < len(tree)):
            raise UserError(f"{'.'.join(path)}: expected an index into a list of {len(tree)}.")
        key: int | str = int(head)
        current = tree[int(head)]
    else:
        key, current = head, tree.get(head)
    if rest:
        if rest[0].isdigit() and isinstance(current, str):  # a list of one needs no brackets
            tree[key] = [current]
        elif not isinstance(current, dict | list):
            # `data.train=x.jsonl data.train.limit=8` keeps the path.
            tree[key] = {shorthand: current} if isinstance(current, str) else {}
        _assign(tree[key], rest, value, section)
    elif isinstance(value, dict):  # merged, and copied so that the caller's stays as it is
        tree[key] = current if isinstance(current, dict) else {}
        for inner, inner_value in value.items():
            _assign(tree[key], [inner], inner_value)
    elif isinstance(current, dict) and current and _completes(current, section, value):
        current |= {} if value is True else {shorthand: value}
    else:
        tree[key] = value


def _completes(given: dict[str, Any], section: str, value: Any) -> bool:
    if value is True:
        return section in SWITCHES
    others = BESIDE_A_SHORTHAND - {SHORTHANDS.get(section), "model", "rows"}
    return section in SHORTHANDS and isinstance(value, str) and given.keys() <= others


def configs_to_score(arguments: Sequence[str]) -> dict[str, Config]:
    """By name, one for each model among the arguments; else one, for the `model` of the settings.

    A run or its checkpoint has the run's own settings, and any other model those of the first run.
    """
    named = dict.fromkeys(filter(None, map(_model_named, arguments)))
    rest = [argument for argument in arguments if not _model_named(argument)]
    first = next(filter(None, map(_run_around, named)), None)
    if named and "model" in (given := read_settings([a for a in rest if "=" in a])):
        if len(named) > 1:
            raise UserError("model is set, but the models to score are named already. Remove it.")
        named = {given["model"]: None}
    overrides = read_settings([a for a in rest if "=" in a])
    for key in sorted((overrides.get("rollout") or {}).keys() & {"samples", "temperature"}):
        raise UserError(f"rollout.{key} has no effect here, as answers go by eval.{key}. Set that.")
    has_new_rows = bool((read_settings(rest).get("data") or {}).get("eval"))
    configs = {}
    for name in named or [""]:
        own: dict[str, Any] = {}
        if run := (first if len(named) == 1 else _run_around(name) or first):
            own = _settings_to_score(run, name, has_new_rows)
        settings = read_settings(rest, own) | ({"model": name} if name else {})
        method = (
            FOR_PROMPTS if settings.get("rewards") or settings.get("environment") else FOR_REPLIES
        )
        config = Config(**{"method": method} | settings)
        configs[config.model] = config
    return configs


def _settings_to_score(run: Path, model: str, has_new_rows: bool) -> dict[str, Any]:
    """The run's, less those that suit only its machine, its own rows or its start."""
    own = read_settings([str(run / "config.yaml")])
    own |= {"output": str(run), "resume_from": None, "parallel": {}, "callbacks": []}
    unfit = [*OF_THE_MACHINE, *OF_THE_ROWS * has_new_rows]
    unfit += OF_THE_START if _run_around(model) == run else ["revision"] * (model != own["model"])
    if _run_around(model) != run:
        unfit += [n for n in OF_THE_PROMPTS if not any(k.startswith(n) for k in leaves(own))]
    for section, _, key in (name.rpartition(".") for name in unfit):
        (own.get(section) or {} if section else own).pop(key, None)
    return own


def _model_named(argument: str) -> str | None:
    path = os.path.expanduser(argument)  # noqa: PTH111 (Path raises on long text)
    if os.path.isfile(path) and Path(path).name == "config.yaml" and _is_run(Path(path).parent):  # noqa: PTH113
        return str(Path(path).parent)
    is_other = "=" in argument or _is_file_of_settings(argument)
    return argument if os.path.isdir(path) or not is_other else None  # noqa: PTH112


def _run_around(model: str) -> Path | None:
    """The run that this is, or whose model or checkpoint this is."""
    path = Path(model).expanduser()
    for run in (path, *path.parents) if path.is_dir() else ():
        if path.relative_to(run).parts[:1] in ((), ("model",), ("checkpoints",)) and _is_run(run):
            return run
    return None


def _is_run(folder: Path) -> bool:
    return (folder / "environment.json").is_file() and (folder / "config.yaml").is_file()


def config_to_score(arguments: Sequence[str]) -> Config:
    first, *others = configs_to_score(arguments).values()
    if others:
        raise UserError(f"Name one model, and not both {first.model} and {others[0].model}.")
    return first
