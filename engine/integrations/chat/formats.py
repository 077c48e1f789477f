"""Makes a conversation of a file's row, in whichever of the usual formats it is."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import ConfigError, first_few, suggest

Message = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = ("system", "developer", "user", ASSISTANT, "tool")
_OTHER_ROLES = {"human": "user", "gpt": ASSISTANT, "function_call": ASSISTANT}
_OTHER_ROLES |= dict.fromkeys(("observation", "function", "ipython"), "tool")
_SIDES = ("chosen", "rejected")
_FORMATS = "`messages`, `conversations`, `prompt` with `completion`, `instruction` with `output`, or `text`"


@dataclass
class Conversation:
    """Messages as a chat template takes them.

    Attributes:
        scored: The indices of the assistant's messages that are trained on.
        variables: What the template gets besides, such as `tools`.
        plain: For a tokenizer without a template, a prompt and its completion as they are. None if it needs one.
    """

    messages: list[Message]
    scored: list[int]
    variables: dict[str, Any] = field(default_factory=dict)
    plain: tuple[str, str] | None = None


def conversation_of(row: Any) -> Conversation:
    """The conversation in a row. One without messages is a `text`, of which all is scored.

    Raises:
        ConfigError: The row is in no known format, or has nothing to score.
    """
    row = _as_mapping(row, "a row")
    for key in ("messages", "conversations"):
        if key in row:
            return _conversation(row, [], _messages(row[key], key))
    if "prompt" in row and "completion" in row:
        conversation = _conversation(row, _as_turns(row, "prompt", "user"), _as_turns(row, "completion", ASSISTANT))
        is_plain = isinstance(row["prompt"], str) and isinstance(row["completion"], str) and "system" not in row
        conversation.plain = (row["prompt"], row["completion"]) if is_plain else None
        return conversation
    if "instruction" in row and row.keys() & {"output", "response"}:
        return _conversation(row, [], _alpaca(row))
    if "text" in row:
        if not _text(row["text"], "text").strip():
            raise ConfigError("there is nothing to score: `text` is empty.")
        return Conversation([], [], plain=("", row["text"]))
    hint = " For `chosen` and `rejected`, set `pairs: true`." if "chosen" in row else ""
    raise ConfigError(f"a row needs {_FORMATS}. This one has {first_few(row, 8) or 'no keys'}.{hint}")


def pair_of(row: Any) -> list[Conversation]:
    """The `chosen` and the `rejected` conversation of a row. What they begin with alike is the prompt."""
    row = _as_mapping(row, "a row")
    if "chosen" not in row or "rejected" not in row:
        raise ConfigError(f"with `pairs`, a row needs `chosen` and `rejected`. This one has {first_few(row, 8)}.")
    sides = [_as_turns(row, key, ASSISTANT) for key in _SIDES]
    asked = next((key for key in ("prompt", "conversations") if key in row), None)
    if asked and not any(map(_is_whole, sides)):
        context = {key: value for key, value in row.items() if key not in ("messages", "conversations")}
        return [conversation_of({**context, "prompt": row[asked], "completion": row[key]}) for key in _SIDES]
    prompt = _as_turns(row, asked, "user") if asked else []
    # A whole conversation has the prompt already if that is a mere text, or if it begins with it.
    is_text = isinstance(row.get("prompt"), str)
    chosen, rejected = (
        side if _is_whole(side) and (is_text or side[: len(prompt)] == prompt) else prompt + side for side in sides
    )
    if not (_is_whole(chosen) and _is_whole(rejected)):
        raise ConfigError("`chosen` and `rejected` need a `prompt`, unless both are whole lists of messages.")
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if any(_is_whole(side[shared:]) for side in (chosen, rejected)):
        raise ConfigError(f"`chosen` and `rejected` must first differ in an answer, not in message {shared + 1}.")
    return [_conversation(row, chosen[:shared], side[shared:]) for side in (chosen, rejected)]


def _is_whole(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] != ASSISTANT


def _conversation(row: Mapping[str, Any], prompt: list[Message], rest: list[Message]) -> Conversation:
    """The assistant's turns in `rest` are scored. One that opens a conversation answers nothing, and is not."""
    messages = prompt + rest
    if row.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": _text(row["system"], "system")})
    weights = [message.pop("weight", message.pop("train", 1)) for message in messages]
    if any(weight not in (0, 1) for weight in weights):
        raise ConfigError("a message's `weight` is 1, or 0 for a turn that is not scored.")
    places = range(max(len(messages) - len(rest), 1), len(messages))
    scored = [index for index in places if messages[index]["role"] == ASSISTANT and weights[index]]
    if not any(messages[index]["content"].strip() or "tool_calls" in messages[index] for index in scored):
        raise ConfigError("there is nothing to score: the assistant gives no answer in this conversation.")
    return Conversation(messages, scored, _variables(row))


def _variables(row: Mapping[str, Any]) -> dict[str, Any]:
    """What a row has for the template. `functions` are OpenAI's older form of `tools`."""
    lists = {key: _decoded(row.get(key) or []) for key in ("tools", "functions", "documents")}
    for key, value in lists.items():
        if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
            raise ConfigError(f"`{key}` must be a list of JSON objects.")
    lists["tools"] = lists["tools"] + [{"type": "function", "function": each} for each in lists.pop("functions")]
    variables = _as_mapping(_decoded(row.get("chat_template_kwargs") or {}), "chat_template_kwargs")
    return variables | {key: value for key, value in lists.items() if value}


def _alpaca(row: Mapping[str, Any]) -> list[Message]:
    history = row.get("history", [])
    if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
        raise ConfigError("`history` must be a list of pairs, each an instruction and its output.")
    parts = (_text(row.get(key, ""), key) for key in ("instruction", "input", "context"))
    answer = "output" if "output" in row else "response"  # Dolly's name, as `context` is.
    exchanges = [*history, ["\n\n".join(filter(None, parts)), _text(row[answer], answer)]]
    return [
        {"role": role, "content": _text(text, "history")}
        for exchange in exchanges
        for role, text in zip(("user", ASSISTANT), exchange, strict=True)
    ]


def _as_turns(row: Mapping[str, Any], key: str, role: str) -> list[Message]:
    """A field that holds messages, or the text of one."""
    value = row[key]
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return _messages([value] if isinstance(value, dict) else value, key)


def _messages(value: Any, key: str) -> list[Message]:
    if not isinstance(value, list):
        raise ConfigError(f"`{key}` must be a list of messages, found {_kind_of(value)}.")
    return [_message(_as_mapping(each, "a message")) for each in value]


def _message(message: Message) -> Message:
    """OpenAI's and ShareGPT's spellings become those of transformers. Keys that it does not know are passed on."""
    given = message.pop("role") if "role" in message else message.pop("from", None)
    if given is None:
        raise ConfigError(f"a message needs a `role`. This one has {first_few(message, 8) or 'no keys'}.")
    role = _OTHER_ROLES.get(str(given), given)
    if role not in _ROLES:
        raise ConfigError(f"the role {str(given)[:40]!r} is unknown.{suggest(given, _ROLES)}")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    calls = _decoded(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    if given == "function_call":
        calls, content = _decoded(content), ""
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise ConfigError(f"a message of the {role} has no `content`.")
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    return {"role": role, "content": _text("" if content is None else content, "content"), **message}


def _tool_call(value: Any) -> Message:
    """Templates take a call's arguments as a mapping. Given OpenAI's text, they would quote it a second time."""
    call = _as_mapping(value, "a tool call")
    if "function" not in call:
        call["function"] = {key: call.pop(key) for key in ("name", "arguments") if key in call}
    function = _as_mapping(call["function"], "a tool call's `function`")
    arguments = _decoded(function.get("arguments") or {})
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise ConfigError("a tool call needs a `name`, and `arguments` that are a JSON object.")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _text_of_part(part: Any) -> str:
    if not isinstance(part, dict) or part.get("type") != "text":
        raise ConfigError("a message has a part that is not text, such as an image. Chat takes text alone.")
    return _text(part.get("text"), "text")


def _decoded(value: Any) -> Any:
    """Tables keep mappings of varying shape as JSON text. Other text is left for the caller to refuse."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _as_mapping(value: Any, what: str) -> dict[str, Any]:
    """A copy without the keys that are null, which a table has filled in."""
    if not isinstance(value, dict):
        raise ConfigError(f"{what} must be a JSON object, found {_kind_of(value)}.")
    return {key: each for key, each in value.items() if each is not None}


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"`{key}` must be text, found {_kind_of(value)}.")
    return value


def _kind_of(value: Any) -> str:
    kinds = {str: "text", list: "a list", dict: "an object", int: "a number", float: "a number", type(None): "null"}
    return kinds.get(type(value), f"a {type(value).__name__}")
