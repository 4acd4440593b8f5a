"""Recognises the shape of a record: a conversation, a prompt with a completion, or plain text."""

import json
import re
from typing import Any

from trueup.config.data import Data
from trueup.errors import UserError, suggest
from trueup.records import Content, Message, Row

# For each of our columns, the names that it is recognised under, in order of preference.
NAMES = {
    "messages": ("messages",),
    "prompt": ("prompt", "question", "problem"),
    "completion": ("completion", "response", "solution", "answer"),
    "text": ("text",),
    "system": ("system",),
    "tools": ("tools",),
    "answer": ("answer", "ground_truth", "solution"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "ranked": ("ranked", "completions", "responses"),
    "label": ("label", "kto_tag"),
}
ROLES = ("system", "developer", "user", "assistant", "tool")
PLACEHOLDER = re.compile(r"\{(\{\w*\})\}|(?<!\\boxed)\{([^\W\d]\w*)\}")  # {{text}} or {column}


class BadRow(Exception):
    """Says what is wrong with a row. The caller adds where it is."""


def read_row(origin: str, record: Any, settings: Data, has_template: bool, is_rl: bool) -> Row:
    if not isinstance(record, dict):
        raise BadRow(f"a row should be an object with named columns, not {record!r:.40}")
    ours = our_columns(record, settings)
    prompt, reply = _prompt_and_reply(ours, record, settings)
    if is_rl and not prompt:
        raise BadRow("there is no prompt to sample from")
    if not is_rl and not (reply.strip() if isinstance(reply, str) else reply):
        raise BadRow(f"there is no reply to train on. {column_hint(record, 'completion')}")

    system = _text(ours["system"], "system") if ours.get("system") else settings.system
    is_conversation = isinstance(prompt, list) or isinstance(reply, list)
    if is_conversation and settings.chat is False:
        raise BadRow("it is a conversation, but data.chat is false")
    text_prompt = prompt if isinstance(prompt, str) and not is_conversation else None
    if is_conversation or (system and prompt and has_template):
        prompt, reply = as_messages(prompt, "user"), as_messages(reply, "assistant")
        if system and not any(message["role"] in ("system", "developer") for message in prompt):
            prompt = [{"role": "system", "content": system}, *prompt]
    elif system and prompt:
        prompt = f"{system}\n\n{prompt}"
    elif system:
        raise BadRow("plain text has no place for a system prompt")

    columns = dict(record)
    if "answer" in ours:
        columns["answer"] = ours["answer"]
    elif reply and (isinstance(reply, str) or reply[-1]["role"] == "assistant"):
        columns["answer"] = reply if isinstance(reply, str) else reply[-1]["content"]
    tools = _json(ours["tools"], "tools") if ours.get("tools") else None
    return Row(origin, prompt, reply, tools=tools, columns=columns, text_prompt=text_prompt)


def as_messages(value: Content | None, role: str) -> list[Message]:
    if isinstance(value, list):
        return value
    return [{"role": role, "content": value}] if value else []


def our_columns(record: dict[str, Any], settings: Data) -> dict[str, Any]:
    folded = _fold_keys(record)
    ours: dict[str, Any] = {}
    name: str
    for name, theirs in settings.columns.items():
        if theirs not in record and theirs.lower() not in folded:
            raise BadRow(
                f"there is no column {theirs}, which data.columns names. {suggest(theirs, record)}"
            )
        ours[name] = record.get(theirs, folded.get(theirs.lower()))
    shape_is_given = bool(ours.keys() & {"messages", "prompt", "text"})
    for name, candidates in NAMES.items():
        if name not in ours and not (shape_is_given and name in ("messages", "prompt", "text")):
            ours[name] = next((folded[c] for c in candidates if folded.get(c) is not None), None)
    return {name: value for name, value in ours.items() if value is not None}


def _prompt_and_reply(
    ours: dict[str, Any], record: dict[str, Any], settings: Data
) -> tuple[Content, Content | None]:
    """In a conversation, the reply runs from the first assistant turn. Plain text is all reply."""
    prompt: Content
    reply: Content | None
    if "messages" in ours:
        messages = _messages(_json(ours["messages"], "messages"))
        if "completion" in ours and messages and messages[-1]["role"] != "assistant":
            messages += as_messages(read_content(ours["completion"], "completion"), "assistant")
        roles = [message["role"] for message in messages]
        first = roles.index("assistant") if "assistant" in roles else len(roles)
        prompt, reply = messages[:first], messages[first:]
    elif "prompt" in ours or ("text" not in ours and settings.prompt_template):
        prompt = read_content(ours.get("prompt", ""), "prompt")
        reply = read_content(ours["completion"], "completion") if "completion" in ours else None
    elif "text" in ours:
        if settings.prompt_template:
            raise BadRow("plain text has no prompt for data.prompt_template")
        text = _text(ours["text"], "text")
        if str(ours.get("completion", "")).strip() not in text and "text" not in settings.columns:
            raise BadRow(
                "it has a text and a separate reply. Name the text's column in "
                "data.columns.prompt to train the reply, or in data.columns.text to train the text"
            )
        return "", text
    else:
        raise BadRow(f"there is no messages, prompt or text. {column_hint(record, 'prompt')}")

    if template := settings.prompt_template:
        if isinstance(prompt, str):
            return fill(template, record | ({"prompt": prompt} if "prompt" in ours else {})), reply
        last = max((i for i, m in enumerate(prompt) if m["role"] == "user"), default=None)
        if last is None:
            raise BadRow("there is no user turn for data.prompt_template")
        filled = fill(template, record | {"prompt": prompt[last]["content"]})
        prompt[last] = prompt[last] | {"content": filled}
    if isinstance(prompt, str) and not prompt.strip():
        raise BadRow("the prompt is empty")
    return prompt, reply


def check_prompt_template(settings: Data) -> None:
    if not settings.prompt_template:
        return
    names = [match[2] for match in PLACEHOLDER.finditer(settings.prompt_template) if match[2]]
    if not names:
        raise UserError("data.prompt_template needs {prompt}, or another column's name in braces.")
    for ours in ("answer", "completion"):
        for name in set(names) & {settings.columns.get(ours), ours}:
            raise UserError(
                f"data.prompt_template would show the model its {ours}, through {{{name}}}. "
                f"For that text itself, write {{{{{name}}}}}."
            )


def fill(template: str, record: dict[str, Any]) -> str:
    values = []

    def value(match: re.Match[str]) -> str:
        if (name := match[2]) is None:
            return match[1]
        if name not in record:
            raise BadRow(
                f"there is no column {name}, which data.prompt_template names. "
                + suggest(name, record)
            )
        values.append(_text("" if record[name] is None else record[name], name))
        return values[-1]

    filled = PLACEHOLDER.sub(value, template)
    if not "".join(values).strip():
        raise BadRow("the prompt is empty")
    return filled


def read_content(value: Any, name: str) -> Content:
    if isinstance(value, list | dict):
        return _messages(value if isinstance(value, list) else [value])
    return _text(value, name)


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRow("a conversation should be a list of objects with a role and a content")
    return [_message(_fold_keys(item)) for item in value]


def _message(item: dict[str, Any]) -> Message:
    role = str(item.get("role")).strip().lower()
    if role not in ROLES:
        raise BadRow(f"a message has the role {item.get('role')!r}. {suggest(role, ROLES)}")
    message = {key: value for key, value in item.items() if value not in (None, [])}
    if item.get("weight") not in (None, 0, 1):
        raise BadRow(f"a message's weight is {item['weight']!r}; it can be 0 or 1")
    if item.get("content") is None and "tool_calls" not in message:
        raise BadRow(f"a message of the {role} has no content")
    if "tool_calls" in message:
        calls = _json(message["tool_calls"], "tool_calls")
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    content = message.get("content", "")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(_text(part, "a part of a message") for part in parts)
    return message | {"role": role, "content": _text(content, "a message's content")}


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates encode the arguments themselves, so a string would be encoded twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow("a tool call has no function name")
    arguments = _json(function.get("arguments") or {}, "a tool call's arguments")
    function = {"name": function["name"], "arguments": arguments}
    return {**call, "type": "function", "function": function}


def _text(value: Any, name: str) -> str:
    if type(value) in (int, float) and value == value:  # NaN is how pandas writes a blank
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"{name} should be text, not {value!r:.40}")
    if re.search("[\ud800-\udfff]", value):
        raise BadRow(f"{name} holds half of a Unicode surrogate pair")
    return value


def _json(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise BadRow(f"{name} is text that is not valid JSON") from None


def _fold_keys(record: dict[str, Any]) -> dict[str, Any]:
    folded = {str(key).strip().lower(): value for key, value in record.items()}
    return folded | {key: value for key, value in record.items() if key in folded}


def column_hint(record: dict[str, Any], ours: str) -> str:
    return (
        f"Its columns are: {', '.join(map(str, record))}. "
        f"If one of them is the {ours}, name it in data.columns.{ours}"
    )
