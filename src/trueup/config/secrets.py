"""Keeps API keys and passwords out of the settings that are saved, shown or sent to a tracker."""

import os
import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "<hidden>"
SECRET_NAME = re.compile(
    r"secret|passw|passphrase|pwd|credential|authorization|bearer|cookie|webhook|(^|[\W_])pass$|^auth$"
    r"|(api|access|auth|private|subscription|license|session|hf)\W?_?(key|token)s?$",
    re.I,
)
# Also answer_key and stop_token, so the value decides.
MAYBE_SECRET_NAME = re.compile(r"(key|token|auth|sig|signature)s?(?-i:(?![a-z]))", re.I)
SECRET_PARTS = re.compile(
    r"(?<=://)([^/\s]+|[^/\s:]+:\S+)(?=@)"  # a URL's user and password
    r"|\b(sk|pk|rk|hf|gsk|xai|gh[pousr]|glpat|xox[a-z])[-_][\w-]{8,}"  # as services' keys begin
    r"|(?<=\bBearer )\S+|(?<=\bBasic )[\w+/]*[\d=][\w+/=]*"
    r"|\b(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{20,}\b"  # as nobody writes a word
    r"|\b[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}\b"
)
# In a URL's query, a connection string, a header or JSON.
ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)(["']?(?:=|: |:(?=["']))\s*["']?)([^&;\s"']+)""")
SHORTEST_KEY = 8


def without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Only a reward's `args` and the section of a user's own method take free values."""
    settings = settings | {name: _hide(own) for name, own in own_section(settings).items()}
    if not isinstance(rewards := settings.get("rewards"), list):
        return settings
    hidden = [r | {"args": _hide(r["args"])} if "args" in r else r for r in rewards]
    return settings | {"rewards": hidden}


def own_section(settings: dict[str, Any]) -> dict[str, Any]:
    """That of a method which is named as `file.py:Class`, by its name."""
    method = settings.get("method")
    if not (isinstance(method, str) and ":" in method):
        return {}
    name = re.split("[:.]", method)[-1].lower()
    return {name: settings[name]} if name in settings else {}


def redacted(text: str, args: dict[str, Any]) -> str:
    """An error may quote the request that failed."""
    known = {*_secrets_in(args, _hide(args)), *_keys_of_the_environment()}
    for secret in sorted(known, key=len, reverse=True):
        edge = r"\b" * (len(secret) < SHORTEST_KEY and secret.isalnum())  # it may be in any word
        text = re.sub(edge + re.escape(secret) + edge, HIDDEN, text)
    return str(_hide(text))


def _secrets_in(value: Any, hidden: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _secrets_in(value[key], hidden[key])
    elif isinstance(value, str) and hidden == HIDDEN:
        yield value


def _hide(value: Any, name: str = "", is_secret: bool = False) -> Any:
    is_secret = is_secret or bool(SECRET_NAME.search(name))
    if isinstance(value, dict):
        return {key: _hide(item, str(key), is_secret) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide(item, name, is_secret) for item in value]
    if is_secret and value and not isinstance(value, bool):
        return HIDDEN
    if not isinstance(value, str):
        return value
    if _looks_like_a_key(name, value) or value in _keys_of_the_environment():
        return HIDDEN
    value = SECRET_PARTS.sub(HIDDEN, value)
    return ASSIGNMENT.sub(lambda found: found[1] + found[2] + _hide(found[3], found[1]), value)


def _looks_like_a_key(name: str, value: str) -> bool:
    is_a_word = re.fullmatch(r"[a-z]{1,15}(_[a-z]{1,15})*|<.*>", value)
    return bool(MAYBE_SECRET_NAME.search(name)) and len(value) >= SHORTEST_KEY and not is_a_word


def _keys_of_the_environment() -> set[str]:
    named = (
        value
        for name, value in os.environ.items()
        if SECRET_NAME.search(name)
        or (name.endswith(("_KEY", "_TOKEN")) and _looks_like_a_key(name, value))
    )
    return {value for value in named if len(value) >= SHORTEST_KEY and not value.startswith("/")}
