"""Writes out a conversation with a tokenizer's chat template, and finds what the assistant has written in it.

One rule decides that: a turn is trained as it would be generated. Its context is the template's prompt for the messages
before it, and it is scored from there through its end token. Turns share a text as long as each later prompt begins
with them. Where a template rewrites earlier turns, as those do that drop old reasoning, a conversation has several.
"""

from __future__ import annotations

import datetime
import functools
import os
import re
from dataclasses import dataclass
from typing import Any

from ...errors import ConfigError
from .formats import ASSISTANT, Conversation, Message

Span = tuple[int, int]

# Some templates write today's date, by which a resume on another day would get other tokens.
_TODAY = datetime.datetime(2025, 1, 1)
_DATE_FIELDS = [f"%{letter}" for letter in "aAbBdHIjmMpSyY"]

# `{% generation %}` is made a call of a macro, which puts this mark on both sides. No text has these characters.
_MARK = "\ufdd0\ufdd1"
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

_PROBE = "Zq7probe"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_WORD = re.compile(r"\w+")
_MEND = "Set `template` to a .jinja file that"


@dataclass
class Sequence:
    """A text that is tokenized as one, with the spans of characters that are scored.

    Attributes:
        is_plain: Whether no template has made it, so that it lacks the tokens that open a document.
    """

    text: str
    spans: list[Span]
    is_plain: bool = False


class Template:
    """Turns conversations into sequences. `tokenizer` is one of transformers', and need not have a chat template.

    The template gets the `variables`, unless a conversation has others of their names.
    """

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        self._shown: set[str] = set()  # The roles and variables that the template is known to write out.

    def sequences(self, conversation: Conversation) -> list[Sequence]:
        """The sequences in which each scored turn comes once.

        Raises:
            ConfigError: The template refuses the conversation or drops a part of it, or a turn can't be told.
        """
        if conversation.plain and not (conversation.messages and self._tokenizer.chat_template):
            prompt, completion = conversation.plain
            text = prompt + completion.removesuffix(self._eos) + self._eos
            return [Sequence(text, [(len(prompt), len(text))], is_plain=True)]
        if not self._tokenizer.chat_template:
            raise ConfigError(
                f"the tokenizer of {self._tokenizer.name_or_path} has no chat template. Set `tokenizer` to one that "
                "has, such as that of the model's instruction-tuned version, or `template` to a .jinja file."
            )
        self._check_is_shown(conversation)
        found: list[Sequence] = []
        for index in reversed(conversation.scored):
            turn = self._turn(conversation.messages[:index], conversation.messages[index], conversation.variables)
            later = next((each for each in found if each.text.startswith(turn.text)), None)
            if later is None:
                found.append(turn)
            else:
                later.spans += turn.spans
        return found[::-1]

    def _turn(self, history: list[Message], message: Message, variables: dict[str, Any]) -> Sequence:
        """One turn after its prompt. If the template has `{% generation %}`, that says what is scored."""
        prompt = self._render(history, variables, is_prompt=True)
        whole = self._render([*history, message], variables)
        text, spans = whole.text, whole.spans[len(prompt.spans) :]
        if not text.startswith(prompt.text):
            # Some templates write the history otherwise once it has an answer. Mistral's then drops the system prompt.
            answer = self._answer_alone(message, variables)
            if answer is not None and text.endswith(answer):
                shift = len(prompt.text) + len(answer) - len(text)
                text, spans = prompt.text + answer, [(start + shift, end + shift) for start, end in spans]
            elif not spans:
                raise ConfigError(_cannot_tell(prompt.text, text))
        if not spans and whole.spans == prompt.spans and self._has_tags:
            raise ConfigError("the chat template has {% generation %}, but not around this conversation's answer.")
        *earlier, (start, marked_end) = spans or [(len(prompt.text), 0)]
        _check_is_written(message, text[min(len(prompt.text), start, *(each[0] for each in earlier)) :])
        trailer, added = self._ending
        end = max(len(text.removesuffix(trailer)), marked_end)
        return Sequence(text[:end] + added, [*earlier, (start, end + len(added))])

    def _answer_alone(self, message: Message, variables: dict[str, Any]) -> str | None:
        """What follows the prompt in the shortest conversation that has this answer. None if it does not follow."""
        prompt = self._render([_QUESTION], variables, is_prompt=True).text
        whole = self._render([_QUESTION, message], variables).text
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The prompt may end with an empty block of reasoning that no turn has, as Gemma 4's does.
        probe: Message = {"role": ASSISTANT, "content": _PROBE}
        header = self._render([_QUESTION, probe], variables).text.partition(_PROBE)[0]
        reasoned = self._render([_QUESTION, probe | {"reasoning_content": _PROBE}], variables).text.split(_PROBE)
        closer = reasoned[1].strip() if len(reasoned) == 3 else ""
        answer = whole[len(header) :]
        is_closed = closer and prompt.rstrip().endswith(closer) and closer not in answer
        return answer if is_closed and prompt.startswith(header) and whole.startswith(header) else None

    @functools.cached_property
    def _ending(self) -> tuple[str, str]:
        """What the template writes after an answer's end token, and the end token to add if it writes none.

        That is the tokenizer's own if each turn has it, and else the first special token after the answer.
        """
        exchange = [_QUESTION, {"role": ASSISTANT, "content": _PROBE}]
        closing = self._render(exchange, {}).text.rpartition(_PROBE)[2]
        between = self._render([*exchange, _QUESTION], {}, is_prompt=True).text.rpartition(_PROBE)[2]
        specials = [each.content for each in self._tokenizer.added_tokens_decoder.values() if each.special]
        ends = {token: closing.index(token) + len(token) for token in specials if token.strip() and token in closing}
        if not ends:
            return closing[len(closing.rstrip()) :], self._eos
        own = ends.get(self._tokenizer.eos_token)
        return closing[own if own and between.startswith(closing[:own]) else min(ends.values()) :], ""

    @property
    def _eos(self) -> str:
        if not self._tokenizer.eos_token:
            raise ConfigError(f"the tokenizer of {self._tokenizer.name_or_path} has no token that ends a text.")
        return str(self._tokenizer.eos_token)

    def _check_is_shown(self, conversation: Conversation) -> None:
        """Refuse a role or tools that the template passes over in silence. Each is tried when it first comes."""
        messages, variables = conversation.messages, conversation.variables
        for index, message in enumerate(messages[: conversation.scored[-1]]):
            role = message["role"]
            if role != ASSISTANT and role not in self._shown:
                answered = next(each for each in conversation.scored if each > index)
                history = [*messages[:index], {**message, "content": _PROBE}, *messages[index + 1 : answered]]
                if _PROBE not in self._turn(history, messages[answered], variables).text:
                    raise ConfigError(f"the chat template leaves out the message of the role `{role}`. {_MEND} has it.")
                self._shown.add(role)
        if "tools" in variables and "tools" not in self._shown:
            history = messages[: conversation.scored[0]]
            without = {key: value for key, value in variables.items() if key != "tools"}
            if self._render(history, variables, is_prompt=True) == self._render(history, without, is_prompt=True):
                raise ConfigError(f"the chat template leaves out `tools`. {_MEND} has them, or take them out.")
            self._shown.add("tools")

    @property
    def _has_tags(self) -> bool:
        return bool(_GENERATION.search(self._tokenizer.get_chat_template()))

    def _render(self, messages: list[Message], variables: dict[str, Any], *, is_prompt: bool = False) -> Sequence:
        """The template's text, with the spans that it marks."""
        variables = self._variables | variables
        try:
            source = _prepared(self._tokenizer.get_chat_template(tools=variables.get("tools")))
            marked = self._tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, add_generation_prompt=is_prompt, **variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ConfigError(f"the chat template fails on this conversation: {error}") from None
        parts = marked.split(_MARK)
        spans, at = [], 0
        for index, part in enumerate(parts):
            if index % 2:
                spans.append((at, at + len(part)))
            at += len(part)
        return Sequence("".join(parts), spans)


@functools.lru_cache(8)
def _prepared(source: str) -> str:
    """A template that marks its `{% generation %}` blocks in its output, and has a fixed date."""
    fields = {each: _TODAY.strftime(each) for each in _DATE_FIELDS} | {"%-d": "1", "%-m": "1"}
    dated = "".join(f" | replace('{field}', '{value}')" for field, value in fields.items())
    macros = (
        f"{{% macro strftime_now(format) %}}{{{{ format{dated} }}}}{{% endmacro %}}"
        f"{{% macro engine_scored() %}}{_MARK}{{{{ caller() }}}}{_MARK}{{% endmacro %}}\n"
    )
    return macros + _GENERATION.sub(
        lambda tag: tag[1] + ("endcall" if tag[2] else "call engine_scored()") + tag[3], source
    )


def _cannot_tell(prompt: str, whole: str) -> str:
    start = max(len(os.path.commonprefix([prompt, whole])) - 12, 0)  # noqa: RUF071
    return (
        f"the assistant's tokens can't be told: the chat template's prompt for an answer has {prompt[start:][:50]!r}, "
        f"where this answer has {whole[start:][:50]!r}. If the answers have no reasoning, try `chat_template_kwargs: "
        "{enable_thinking: false}`. Else set `template` to a .jinja file that has {% generation %} around them."
    )


def _check_is_written(message: Message, answer: str) -> None:
    """Refuse an answer of which the template has dropped a part. It may change the blanks and signs between words."""
    content = message["content"].strip()
    if content not in answer and not set(_WORD.findall(content)) <= set(_WORD.findall(answer)):
        raise ConfigError(f"the chat template leaves out some of the assistant's text. {_MEND} keeps it.")
    if not all(call["function"]["name"] in answer for call in message.get("tool_calls", ())):
        raise ConfigError(f"the chat template leaves out the assistant's tool calls. {_MEND} has them.")
