"""A reward model in the shape that transformers knows: a sequence classifier with one label."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput

from trueup.errors import UserError, warn
from trueup.model.source import ModelSource


class _Classifier(GenericForSequenceClassification):
    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None, **_: Any) -> Any:
        """With no padding. The generic one expects outputs that recurrent models do not have."""
        assert attention_mask is None or attention_mask.all()
        hidden = self.base_model(input_ids=input_ids, use_cache=False)[0]
        return SequenceClassifierOutput(logits=self.score(hidden[:, -1]))


def classifier_class(config: Any) -> Any:
    """For a family that has none, one is made and registered."""
    known = AutoModelForSequenceClassification._model_mapping
    if type(config) not in known:
        causal = AutoModelForCausalLM._model_mapping[type(config)]
        family = next(kind for kind in causal.__mro__[1:] if issubclass(kind, PreTrainedModel))
        members = {"base_model_prefix": causal.base_model_prefix, "config_class": type(config)}
        name = causal.__name__.removesuffix("ForCausalLM") + "ForSequenceClassification"
        known._extra_content[type(config)] = type(name, (_Classifier, family), members)
    return known[type(config)]


def as_classifier(model: Any, head: torch.Tensor, pad_id: int) -> Any:
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    config.get_text_config().pad_token_id = pad_id
    with torch.device("meta"):
        classifier = classifier_class(config)._from_config(config)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    classifier.score.weight = torch.nn.Parameter(head)
    return classifier.eval()


def reward_tokenizer(source: ModelSource, last_tokens: set[int], is_chat: bool) -> Any:
    """A stock classifier reads the last token that is not padding, so none may end a row."""
    family = source.config.model_type
    try:
        kind = classifier_class(source.config)
        with torch.device("meta"):
            kind._from_config(copy.deepcopy(source.config)).get_parameter("score.weight")
    except (AttributeError, KeyError, ValueError):
        raise UserError(f"model: no sequence classifier can be made of a {family} model.") from None
    if issubclass(kind, _Classifier):
        warn(f"transformers has no classifier for {family}, so only trueup will load this model.")
    tokenizer = copy.deepcopy(source.tokenizer)
    candidates = [tokenizer.pad_token_id, *tokenizer.all_special_ids, *range(len(tokenizer))]
    tokenizer.pad_token_id = next(i for i in candidates if i is not None and i not in last_tokens)
    if not is_chat:
        tokenizer.chat_template = None  # whoever scores with it later must not use one either
    return tokenizer
