"""Datasets in the layouts of the `datasets` library: on the hub, cloned from it, or saved by it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trueup.config.data import Source
from trueup.errors import UserError, first_line, note, warn

DEFAULT_SPLITS = {"data.train": ["train"], "data.eval": ["validation", "test", "dev", "eval"]}


def is_saved_dataset(path: Path) -> bool:
    one_split = all((path / name).is_file() for name in ("state.json", "dataset_info.json"))
    return one_split or (path / "dataset_dict.json").is_file()


def saved_dataset(path: Path, source: Source, setting: str) -> tuple[str, Any]:
    """Its name and its rows."""
    with _library(f"{setting}: {path} does not load as a saved dataset.", setting) as datasets:
        saved = datasets.load_from_disk(str(path))
    if source.subset or (source.split and not isinstance(saved, dict)):
        raise UserError(f"{setting}: {path} has no such subset or split. Remove that setting.")
    return _split_of(saved, source, setting) if isinstance(saved, dict) else (str(path), saved)


def files_of_clone(path: Path, source: Source, setting: str) -> list[Path]:
    """We read them ourselves, since the library would retype their text."""
    failure = f"{setting}: {path} has a README.md, but does not load as the clone of a hub dataset."
    with _library(failure, setting) as datasets:
        files = datasets.load_dataset_builder(str(path), source.subset).config.data_files
    return list(map(Path, _split_of(files or {}, source, setting)[1]))


def hub_dataset(source: Source, setting: str) -> tuple[str, Any]:
    """Its name and its rows."""
    failure = f"{setting}: {source.path} is not a file, and does not load as a hub dataset."
    with _library(failure, setting) as datasets:
        splits = datasets.load_dataset(source.path, source.subset)
    name, rows = _split_of(splits, source, setting)
    if rows.info.builder_name == "csv":
        warn(
            f'{name} is CSV on the hub, which `datasets` may retype: "007" as 7, "NA" as nothing. '
            "To keep such text, download the dataset and name its folder."
        )
    return name, rows


@contextmanager
def _library(failure: str, setting: str) -> Iterator[Any]:
    import datasets  # slow to import, and plain files do not need it

    try:
        yield datasets
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        hint = f" Choose one with {setting}.subset." if "config name" in str(error).lower() else ""
        cause = " ".join(str(error).splitlines()[:2]) or first_line(error)
        raise UserError(f"{failure} {cause}{hint}") from None


def _split_of(splits: Mapping[Any, Any], source: Source, setting: str) -> tuple[str, Any]:
    splits = {str(name): split for name, split in splits.items()}
    wanted = [source.split] if source.split else DEFAULT_SPLITS[setting]
    split = next((name for name in wanted if name in splits), None)
    if split is None:
        raise UserError(
            f"{setting}: {source.path} has no split {wanted[0]}. "
            f"Set {setting}.split to one of: {', '.join(splits)}."
        )
    note(f"{setting}: the {split} split of {source.path}.")
    return f"{source.path} ({split})", splits[split]
