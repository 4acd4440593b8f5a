"""Finds a model and reads all of it but the weights, so that the data can be checked first."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from trueup.errors import UserError, first_line

# Beside an adapter: the changes to its base's config. A config.json there would hide the base.
BASE_CHANGES = "base_config_changes.json"
UNDECLARED_CONTEXT = 2**20  # recurrent and ALiBi models declare no limit


@dataclass
class ModelSource:
    name: str  # as the user gave it
    base: str  # a hub id or an absolute path
    revision: str | None
    adapter: str | None
    adapter_revision: str | None
    adapter_config: Any
    config: Any
    config_changes: dict[str, Any]
    generation_config: Any
    tokenizer: Any

    @property
    def base_is_classifier(self) -> bool:
        return any("SequenceClassification" in name for name in self.config.architectures or [])

    @property
    def is_classifier(self) -> bool:
        return self.base_is_classifier or getattr(self.adapter_config, "task_type", "") == "SEQ_CLS"

    @property
    def context_length(self) -> int:
        text_config = self.config.get_text_config()
        return int(getattr(text_config, "max_position_embeddings", None) or UNDECLARED_CONTEXT)

    @property
    def stop_ids(self) -> set[int]:
        """A model may name other stop tokens in each of its files."""
        ids: set[int] = set()
        for holder in (self.generation_config, self.config.get_text_config(), self.tokenizer):
            named = getattr(holder, "eos_token_id", None)
            ids.update(named if isinstance(named, list) else [] if named is None else [named])
        return ids


def find_model(
    name: str, revision: str | None = None, context_length: int | None = None
) -> ModelSource:
    with loading(name):
        return _find(name, revision, context_length)


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"model: {name} needs its own code, which trueup never runs.") from None
        raise UserError(f"model: cannot load {name}. {first_line(error)}") from None


def _locate(name: str) -> str:
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UserError(f"model: {name} is not a folder.")
        return name
    for folder in (path, path / "model"):
        if (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
            return str(folder.resolve())
    raise UserError(f"model: {name} holds no model: no config.json, and no finished run's model/.")


def _find(given: str, revision: str | None, context_length: int | None) -> ModelSource:
    name = _locate(given)
    if revision and Path(name).is_dir():
        raise UserError(f"revision has no effect on the local folder {name}. Remove it.")

    def optional(filename: str) -> str | None:
        return cached_file(
            name,
            filename,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    base, base_revision, adapter, adapter_config, changes = name, revision, None, None, {}
    if optional("adapter_config.json"):
        adapter, adapter_config = name, PeftConfig.from_pretrained(name, revision=revision)
        if not isinstance(adapter_config, LoraConfig):
            raise UserError(f"model: {name} is an adapter, but not a LoRA one.")
        base, base_revision = adapter_config.base_model_name_or_path, adapter_config.revision
        if base.startswith("/") and not Path(base).is_dir():
            raise UserError(f"model: {name} is an adapter for {base}, which is no longer there.")
        if saved := optional(BASE_CHANGES):
            changes = json.loads(Path(saved).read_text(encoding="utf-8"))

    config = AutoConfig.from_pretrained(base, revision=base_revision, trust_remote_code=False)
    config.get_text_config().update(changes)
    if context_length:
        changes |= _raise_context(config.get_text_config(), context_length)

    own_tokenizer = not adapter or optional("tokenizer_config.json")
    tokenizer = AutoTokenizer.from_pretrained(
        name if own_tokenizer else base,
        revision=revision if own_tokenizer else base_revision,
        trust_remote_code=False,
    )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
        raise UserError(f"model: {name} has no tokenizer files.")
    if "max_position_embeddings" in changes:
        tokenizer.model_max_length = changes["max_position_embeddings"]
    holder = (name, revision) if optional("generation_config.json") else (base, base_revision)
    try:
        generation_config = GenerationConfig.from_pretrained(holder[0], revision=holder[1])
    except OSError:
        generation_config = GenerationConfig.from_model_config(config)
    return ModelSource(
        given,
        base,
        base_revision,
        adapter,
        revision,
        adapter_config,
        config,
        changes,
        generation_config,
        tokenizer,
    )


def _raise_context(config: Any, length: int) -> dict[str, Any]:
    declared = getattr(config, "max_position_embeddings", None) or UNDECLARED_CONTEXT
    if length == declared:
        return {}
    if length < declared:
        raise UserError(
            f"context_length only raises the model's limit, which is {declared} already. "
            "To limit rows, set data.max_length."
        )
    if not getattr(config, "rope_parameters", None):
        raise UserError(f"context_length: this model has learned positions for {declared} tokens.")
    config.max_position_embeddings = length
    return {"max_position_embeddings": length}
