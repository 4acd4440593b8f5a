"""Finds and checks a teacher or a reference, before any weights are loaded."""

from trueup.config import Config
from trueup.config.files import read_yaml
from trueup.config.sections import RopeScaling
from trueup.errors import UserError, note, speaking
from trueup.model.record import run_of
from trueup.model.source import ModelSource, find_model
from trueup.model.vocabulary import extend_tokenizer
from trueup.report.history import read_tree


def companion(
    setting: str, name: str, trained: ModelSource, config: Config, longest: int
) -> ModelSource:
    """A model that reads the same ids as the one in training."""
    try:
        source = find_model(name)
    except UserError as error:
        raise UserError(f"{setting}: {str(error).removeprefix('model: ')}") from None
    if source.is_classifier:
        raise UserError(f"{setting}: {name} is a reward model, and not a language model.")
    ours, theirs = (s.tokenizer.get_vocab().items() for s in (trained, source))
    if differing := ours ^ theirs:
        token, number = min(differing, key=lambda entry: entry[::-1])
        raise UserError(
            f"{setting}: {name} has another vocabulary than {config.model}: only one of "
            f"them has {token!r} as token {number:,}. Choose two models of one family."
        )
    if longest > source.context_length:
        raise UserError(
            f"{setting}: {name} declares {source.context_length:,} positions, but the longest "
            f"row has {longest:,} tokens. Lower data.max_length."
        )
    return source


def start_of_run(trained: ModelSource, config: Config) -> ModelSource:
    # A model that is set beside a run is scored against that run's start.
    folder = trained.run or (config.output and run_of(config.output))
    if not folder:
        raise UserError(
            f"model: {config.method} scores a model against the one that it was trained from, "
            f"but {config.model} is not a run. Name its run, or use a loss with no reference."
        )
    run = read_yaml(folder / "config.yaml")
    scaling = run["rope_scaling"] and RopeScaling(**run["rope_scaling"])
    known = read_tree(folder / "environment.json")
    name = known.get("model_path", run["model"])
    start = find_model(name, run["revision"], run["context_length"], scaling)
    if known.get("weights_fingerprint") not in (None, start.weights_fingerprint):
        raise UserError(
            f"model: {config.model} is scored against {name}, which it was trained from, but "
            "those weights have changed since. Put the earlier ones back."
        )
    start.quantize = trained.quantize
    with speaking(False):
        extend_tokenizer(start, run["chat_template"], run["special_tokens"])
    note(f"The reference is {run['model']}, which {folder} was trained from.")
    return start
