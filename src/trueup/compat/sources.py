"""Data as the `datasets` library names it: a hub set, a file, or a folder of splits."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trueup.compat.keys import Keys, rewritten_rows
from trueup.compat.plan import Plan
from trueup.config.data import Data, Source
from trueup.errors import UserError, speaking

Choices = dict[str, list[str]]  # for each of our columns, the tool's names for it
SPLIT_NAMES = {"train": "train|training", "test": "test|testing|eval|evaluation"}
FIRST_ROWS = re.compile(r"([\w.-]+)(?:\[0?:(\d+)(%?)\])?")
DATA_FILE = re.compile(r"\.(jsonl?|[ct]sv|parquet|arrow|txt|gz)$", re.IGNORECASE)
OF_A_DATASET = ("README.md", "dataset_dict.json")
TURNS = ("prompt", "completion", "chosen", "messages", "conversations")
LOADERS = ("json", "csv", "parquet", "arrow", "text")


def split_source(keys: Keys, name: str, split: str, columns: Choices) -> list[dict[str, Any]]:
    """For `dataset_name`."""
    if Path(name).expanduser().is_file() and split != keys["dataset_train_split"]:
        raise UserError(
            f"dataset_name is one file, so it has no {split} split to evaluate on. Give a "
            "folder with a file for each split, or add data.eval=FILE."
        )
    if Path(name).expanduser().is_file() and split != "train":
        keys.unused["dataset_train_split"] = "dataset_name is one file, all of which is trained"
    return _sources(name, lambda: keys["dataset_config"], split, columns)


def entry_sources(entry: Keys) -> list[dict[str, Any]]:
    """For an entry of `datasets`, which holds the arguments of `load_dataset`."""
    name = entry.required("path")
    if not (found := FIRST_ROWS.fullmatch(entry["split"])):
        raise UserError(
            f"split is {entry['split']}; expected a name, or first rows as in train[:9]."
        )
    split, count, percent = found.groups()
    sources: list[dict[str, Any]]
    if patterns := entry["data_files"]:
        sources = [{"path": file} for pattern in patterns for file in _files(name, pattern)]
    else:
        sources = _sources(name, lambda: entry["name"], split, {})
    if count and len(sources) > 1:
        raise UserError(f"split: {found[0]} takes the first rows of one file, but there are more.")
    if count and not percent:
        sources[0]["limit"] = int(count)
    elif count and (
        rows := opened(entry, Source(**sources[0]), f"So {found[0]} takes all its rows.")
    ):
        sources[0]["limit"] = round(sum(1 for _ in rows.tickets()) * int(count) / 100)
    return sources


def opened(keys: Keys, source: Source, otherwise: str) -> Any:
    """Its records. A config is shown without the network, so then there may be none."""
    from trueup.data.sources import open_source

    if keys.only_shown and not Path(str(source.path)).expanduser().exists():
        return keys.lacks(f"{source.path} is not on this machine.", otherwise)
    with speaking(False):  # the run has the same to say
        return open_source(source, "data.train", source.encoding or Data().encoding)


def keep_text_plain(plan: Plan) -> None:
    """TRL puts only messages through the chat template, and goes by the first row."""
    from trueup.data.values import BadRow

    otherwise = "So if its prompts are plain text, add data.chat=false."
    if not (records := opened(plan.keys, plan.config().data.train[0], otherwise)):
        return
    with suppress(BadRow, StopIteration):  # which the run itself reports
        first = records.record(next(iter(records.tickets()))[1])
        kinds = {type(first.get(name)) for name in TURNS} if isinstance(first, dict) else set()
        if str in kinds and list not in kinds:
            plan.settings["data.chat"] = False


def _files(name: str, pattern: str) -> list[str]:
    folder = Path() if name in LOADERS else Path(name).expanduser()
    if not folder.is_dir():
        raise UserError(
            f"data_files is not supported for {name}, which is no folder on this machine. Download "
            "the files, and give each as a path."
        )
    path = folder / Path(pattern).expanduser()
    root = Path(path.anchor)
    return list(map(str, sorted(root.glob(str(path.relative_to(root)))) or [path]))


def _sources(
    name: str, subset: Callable[[], str | None], split: str, columns: Choices
) -> list[dict[str, Any]]:
    """`subset` is read only where it has an effect."""
    path = Path(name).expanduser()
    if path.is_file() or (path / "state.json").exists() or DATA_FILE.search(name):
        return [file_source(path, columns)]
    if path.is_dir() and not any((path / file).exists() for file in OF_A_DATASET):
        word = re.compile(rf"(?<![a-z])({SPLIT_NAMES.get(split, re.escape(split))})(?![a-z])")
        files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
        named = [file for file in files if word.search(str(file.relative_to(path)).lower())]
        if not (found := named or (files if split == "train" else [])):
            raise UserError(f"{name} has no file with {split} in its name.")
        return [file_source(file, columns) for file in found]
    source: dict[str, Any] = {"path": name, "subset": subset(), "split": split}
    source["columns"] = {ours: names[0] for ours, names in columns.items()}
    return [{key: value for key, value in source.items() if value}]


def file_source(path: Path, columns: Choices) -> dict[str, Any]:
    """A column that the file lacks is left for trueup to recognise."""
    there = _first_record(path)
    named = {ours: name for ours, names in columns.items() for name in names[::-1] if name in there}
    return {"path": str(path)} | ({"columns": named} if named else {})


def is_simple_rl(name: str) -> bool:
    """GPG reads this one data set in a way of its own. It knows it by name; we, by shape too."""
    if not (file := Path(name, "train.parquet").expanduser()).is_file():
        return "simplelr_qwen_level3to5" in name
    first = _first_record(file)
    return isinstance(first.get("prompt"), list) and "target" in first


def simple_rl_rows(keys: Keys, folder: str, split: str) -> str:
    """Each prompt is one message, whose content is the whole text that the model is to see."""
    file = Path(folder).expanduser() / f"{split}.parquet"
    if not file.exists():
        keys.lacks(f"dataset_name: there is no {file}.", "So its prompts are not unwrapped.")
        return str(file)

    def rows() -> Iterator[dict[str, Any]]:
        for number, record in enumerate(_records(file), 1):
            try:
                yield {"prompt": record["prompt"][0]["content"], "answer": str(record["target"])}
            except (LookupError, TypeError):
                raise UserError(
                    f"{file}, row {number}: it needs a prompt that is a list of one message, and "
                    "a target."
                ) from None

    return str(rewritten_rows([file], "simple-rl", rows()))


def _first_record(path: Path) -> dict[str, Any]:
    from trueup.data.values import BadRow

    with suppress(BadRow, UserError, ValueError):  # which the run itself reports
        if path.is_file() and isinstance(first := next(_records(path), None), dict):
            return first
    return {}


def _records(path: Path) -> Iterator[Any]:
    from trueup.data.sources import open_source

    records = open_source(Source(path=str(path)), "data.train", Data().encoding)
    return (records.record(ticket) for _, ticket in records.tickets())
