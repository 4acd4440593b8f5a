"""Messages and tools as OpenAI and ShareGPT write them, in the form that chat templates read."""

from collections.abc import Mapping
from typing import Any

from trueup.config.data import Tag
from trueup.data.values import BadRow, as_text, fold_keys, from_json
from trueup.errors import suggest
from trueup.records import Content, Message

Tags = Mapping[Tag, str]
KEYS: dict[Tag, tuple[str, ...]] = {"role": ("role", "from"), "content": ("content", "value")}
ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    "tool_call": ("tool_call", "function_call"),  # an assistant turn whose content is its calls
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def as_messages(value: Content | None, role: str) -> list[Message]:
    if isinstance(value, list):
        return value
    return [{"role": role, "content": value}] if value else []


def with_reasoning(reasoning: str, reply: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{reply}"


def read_content(value: Any, name: str, tags: Tags) -> Content:
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], tags)
    return as_text(value, name)


def read_messages(value: Any, tags: Tags) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRow("a conversation should be a list of objects with a role and a content")
    return [_message(fold_keys(item), tags) for item in value]


def read_history(value: Any, tags: Tags) -> list[Message]:
    """Alpaca's earlier turns."""
    turns = from_json(value, "history")
    if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        return read_messages(turns, tags)
    if not isinstance(turns, list) or not all(
        isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns
    ):
        raise BadRow("history should be a list of [user, assistant] pairs")
    return [
        {"role": role, "content": as_text(text, "a turn of history")}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = from_json(value, "tools") or []
    tools = [from_json(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools should be a list of objects, each of which describes a function")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def _message(item: dict[str, Any], tags: Tags) -> Message:
    shown = ", ".join(item)
    given, content = (_take(item, name, tags) for name in KEYS)
    if given is None:
        raise BadRow(f"a message has no role. Its keys are: {shown}. Name it in data.tags.role")
    role = _role(given, tags)
    message = {key: value for key, value in item.items() if value not in (None, [])}
    if message.get("weight") in ("0", "1"):
        message["weight"] = int(message["weight"])
    if message.get("weight") not in (None, 0, 1):
        raise BadRow(f"a message's weight is {message['weight']!r:.40}; it can be 0 or 1")

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "tool_call":
        role, calls, content = "assistant", content, None
        if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
            content, closer, calls = calls.partition("</think>")
            content += closer
    if calls := from_json(calls or [], "a tool call"):
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    elif content is None:
        raise BadRow(f"a message of the {role} has no content. Its keys are: {shown}")

    if isinstance(content, list):
        content = _join_parts(content, message)
    if reasoning := next((message[key] for key in REASONING_KEYS if message.get(key)), None):
        message["reasoning_content"] = as_text(reasoning, "a message's reasoning")
    text = "" if content is None else as_text(content, "a message's content")
    return {"role": role, "content": text} | message


def _take(item: dict[str, Any], ours: Tag, tags: Tags) -> Any:
    values = [item.pop(key, None) for key in (tags.get(ours, ours).lower(), *KEYS[ours])]
    return next((value for value in values if value is not None), None)


def _role(given: Any, tags: Tags) -> str:
    roles = {name: role for role, names in ROLES.items() for name in names}
    roles |= {theirs.lower(): ours for ours, theirs in tags.items() if ours in ROLES}
    if (name := str(given).strip().lower()) not in roles:
        raise BadRow(
            f"a message has the role {given!r:.40}. {suggest(name, ROLES)} "
            "Other names go in data.tags"
        )
    return roles[name]


def _join_parts(parts: list[Any], message: Message) -> str:
    """Their text. A part that is reasoning goes to `message`."""
    text = ""
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        if kind in REASONING_KEYS:
            thought = as_text(part.get(kind, part.get("text")), "a part of a message")
            message["reasoning_content"] = f"{message.get('reasoning_content', '')}{thought}"
        elif kind.endswith("text"):
            text += as_text(part.get("text", part.get("value")), "a part of a message")
        else:
            raise BadRow(f"a message has a part of type {kind:.40}, but only text can be trained")
    return text


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates encode the arguments themselves, so a string would be encoded twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow("a tool call has no function name")
    given = function.get("arguments") or function.get("parameters") or {}
    function = {"name": function["name"], "arguments": from_json(given, "a tool call's arguments")}
    rest = {key: value for key, value in call.items() if key not in (*function, "parameters")}
    return rest | {"type": "function", "function": function}
