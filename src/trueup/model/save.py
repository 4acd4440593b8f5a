"""Writes the model as a folder that stock transformers, or stock peft, loads."""

import copy
import json
from pathlib import Path

from transformers import GenerationConfig

from trueup.model.policy import Policy
from trueup.model.source import BASE_CHANGES, ModelSource


def save_model(policy: Policy, source: ModelSource, stop_ids: set[int], folder: Path) -> None:
    if policy.adapted:
        policy.adapted.save_pretrained(folder, save_embedding_layers=False)
        if source.config_changes:
            (folder / BASE_CHANGES).write_text(json.dumps(source.config_changes), encoding="utf-8")
    else:
        # Many published generation configs load but fail the stricter check made on saving.
        policy.model.generation_config = GenerationConfig()
        policy.model.save_pretrained(folder)
    generation_config = copy.deepcopy(source.generation_config)
    generation_config.eos_token_id = sorted(stop_ids)
    generation_config._from_model_config = False
    generation_config.to_json_file(folder / "generation_config.json")
    source.tokenizer.save_pretrained(folder)
