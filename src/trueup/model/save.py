"""Writes a model as a folder that stock transformers, or stock peft, loads."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, GenerationConfig

from trueup.errors import UserError
from trueup.model.load import SCORE_KEY
from trueup.model.lora import flatten_stack
from trueup.model.policy import Policy, ScalarModel
from trueup.model.source import BASE_CHANGES, ModelSource


def save_policy(policy: Policy, source: ModelSource, stop_ids: set[int], folder: Path) -> None:
    if policy.adapted:
        _save_adapter(policy.adapted, source, folder)
    else:
        save_weights(policy.model, folder)
    save_generation_config(source, stop_ids, folder)
    source.tokenizer.save_pretrained(folder)


def save_reward_model(
    model: ScalarModel, source: ModelSource, tokenizer: Any, folder: Path
) -> None:
    head = model.head.detach()
    if model.body.adapted:
        _save_adapter(model.body.adapted, source, folder)
        config = LoraConfig.from_pretrained(folder)
        config.task_type, config.auto_mapping = "SEQ_CLS", None
        config.modules_to_save = sorted({"score", *(config.modules_to_save or [])})
        config.save_pretrained(folder)
        weights = folder / "adapter_model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
        save_file(tensors | {SCORE_KEY: head}, weights, metadata={"format": "pt"})
    else:
        as_classifier(model.body.model, head, tokenizer.pad_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def reward_tokenizer(source: ModelSource, last_tokens: set[int], is_chat: bool) -> Any:
    """A stock classifier reads the last token that is not padding, so none may end a row."""
    if type(source.config) not in AutoModelForSequenceClassification._model_mapping:
        raise UserError(f"model: transformers has no classifier for {source.config.model_type}.")
    tokenizer = copy.deepcopy(source.tokenizer)
    candidates = [tokenizer.pad_token_id, *tokenizer.all_special_ids, *range(len(tokenizer))]
    tokenizer.pad_token_id = next(i for i in candidates if i is not None and i not in last_tokens)
    if not is_chat:
        tokenizer.chat_template = None  # whoever scores with it later must not use one either
    return tokenizer


def as_classifier(model: Any, head: torch.Tensor, pad_id: int) -> Any:
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    config.get_text_config().pad_token_id = pad_id
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    classifier.score.weight = torch.nn.Parameter(head)
    return classifier.eval()


def save_weights(model: Any, folder: Path) -> None:
    # Many published generation configs load but fail the stricter check made on saving.
    model.generation_config = GenerationConfig()
    model.save_pretrained(folder)


def save_generation_config(source: ModelSource, stop_ids: set[int], folder: Path) -> None:
    generation_config = copy.deepcopy(source.generation_config)
    generation_config.eos_token_id = sorted(stop_ids)
    generation_config._from_model_config = False
    generation_config.to_json_file(folder / "generation_config.json")


def _save_adapter(model: Any, source: ModelSource, folder: Path) -> None:
    flatten_stack(model)
    trained_whole = set(model.peft_config["default"].modules_to_save or ())
    carried = any(not trained_whole & set(key.split(".")) for key in source.carried_embeddings)
    model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=carried)
    if source.config_changes:
        (folder / BASE_CHANGES).write_text(json.dumps(source.config_changes), encoding="utf-8")
