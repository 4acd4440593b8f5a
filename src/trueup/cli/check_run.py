"""`trueup check`: a wrong setting is reported at once, and the rest is checked without it."""

import re
from collections.abc import Sequence
from typing import Any

from trueup.config import Config, read_settings
from trueup.errors import UserError, note

REMOVABLE = re.compile(r"([\w.]+) (?:is not a setting|has no effect|is .*; expected)")


def run_check(arguments: Sequence[str]) -> None:
    config, mistakes = _without_mistakes(read_settings(arguments))
    if mistakes:
        note("\n".join([*mistakes, "Checking the rest of the job without that."]))
    from trueup.api import check

    check(config, mistakes)


def _without_mistakes(settings: dict[str, Any]) -> tuple[Config, list[str]]:
    mistakes: list[str] = []
    while True:
        try:
            return Config(**settings), mistakes
        except UserError as error:
            lines = str(error).splitlines()
        named = filter(None, map(REMOVABLE.match, lines))
        removed = [_remove(settings, match[1].split(".")) for match in named]
        if not any(removed):
            raise UserError("\n".join(mistakes or lines))
        mistakes += [line for line in lines if line not in mistakes]


def _remove(tree: Any, path: list[str]) -> bool:
    if isinstance(tree, list):
        return any([_remove(item, path) for item in tree])  # noqa: C419 (from every item)
    if not isinstance(tree, dict) or path[0] not in tree:
        return False
    if len(path) > 1:
        return _remove(tree[path[0]], path[1:])
    del tree[path[0]]
    return True
