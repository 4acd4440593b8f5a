"""The flags of LongWriter's and LongAlign's `train/main.py`."""

from functools import partial
from pathlib import Path

from trueup.compat import trainer
from trueup.compat.arguments import Command
from trueup.compat.fitting import batch_of_rows
from trueup.compat.keys import Keys, Table
from trueup.compat.plan import Plan

NAME = "LongWriter"
SIGNS = {"train_file", "batch_method", "pack_loss"}
TABLE = trainer.TABLE | Table(
    read={"train_file": str, "batch_method": "naive", "pack_loss": False},
    no_effect={"LongWriter ignores them too": "validation_file prompt_column response_column"},
)
ARRAY_SUFFIXES = {"naive": "", "pack": "_pack", "sort": "_sort"}
PACK_TOKENS = 32768


def read_keys(command: Command, only_shown: bool) -> Keys:
    return Keys(command, TABLE, only_shown)


def translate(keys: Keys) -> Plan:
    plan = trainer.start_plan(keys, "sft", {})
    settings, path = plan.settings, Path(keys.required("train_file")).expanduser()
    suffix, packs = keys.choice("batch_method", ARRAY_SUFFIXES), keys["batch_method"] == "pack"
    settings["train.normalize"] = (
        "token" if keys["pack_loss"] or packs else trainer.token_weights(keys)
    )
    settings["data.train"] = str(path)
    trainer.add_trackers(plan, trainer.wandb_project())
    plan.config()  # before the arrays are read
    if path.is_file():  # the conversations that its scripts would tokenise and shuffle
        settings |= {"data.max_length": PACK_TOKENS, "data.overlong": "drop"}
        plan.count_packs = partial(count_packs, capacity=PACK_TOKENS) if packs else None
    elif not path.is_dir():
        keys.lacks(f"train_file: there is no {path}.", "So train.batch_size is not fitted to it.")
    else:
        from trueup.compat.longwriter.arrays import read_folder  # numpy is slow to import

        samples = read_folder(path, suffix)
        settings |= {"data.train": str(samples.file), "data.max_length": max(samples.lengths)}
        settings["data.shuffle"] = False
        units = len(samples.lengths)
        if packs:
            units = samples.packs or count_packs(samples.lengths, samples.width)
        if units != samples.rows:
            size = settings["train.batch_size"]
            settings["train.batch_size"] = batch_of_rows(samples.rows, units, size)
    return plan


def count_packs(lengths: list[int], capacity: int) -> int:
    """A pack is closed when the next row does not fit."""
    packs, room = 0, 0
    for length in lengths:
        if length > room:
            packs, room = packs + 1, capacity
        room -= length
    return packs
