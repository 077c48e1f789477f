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
from collections import Counter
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
_REASONING = ("reasoning_content", "reasoning", "thinking")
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
        self._shown: set[object] = set()  # The kinds of messages and variables that it is known to write out.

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
        messages, scored, variables = conversation.messages, conversation.scored, conversation.variables
        self._check_variables(messages[: scored[0]], variables)
        found: list[Sequence] = []
        for start, index in zip([0, *scored][-2::-1], reversed(scored), strict=True):
            turn = self._turn(messages[:index], messages[index], variables)
            self._check_messages(messages[: index + 1], start, variables, turn.text)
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
                raise self._cannot_tell(prompt.text, text, variables)
        if not spans and whole.spans == prompt.spans and self._has_tags:
            raise ConfigError("the chat template has {% generation %}, but not around this conversation's answer.")
        *earlier, (start, marked_end) = spans or [(len(prompt.text), 0)]
        self._check_answer(message, text[min(len(prompt.text), start, *(each[0] for each in earlier)) :])
        trailer, added, _ = self._ending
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

    @property
    def end_token(self) -> str:
        """The token that ends each answer, at which generating must stop."""
        return self._ending[2]

    @functools.cached_property
    def _ending(self) -> tuple[str, str, str]:
        """What the template writes after an answer's end token, what to add if it writes none, and that token.

        That is the tokenizer's own if each turn has it, and else the first special token after the answer.
        """
        exchange = [_QUESTION, {"role": ASSISTANT, "content": _PROBE}]
        closing = self._render(exchange, {}).text.rpartition(_PROBE)[2]
        between = self._render([*exchange, _QUESTION], {}, is_prompt=True).text.rpartition(_PROBE)[2]
        specials = [each.content for each in self._tokenizer.added_tokens_decoder.values() if each.special]
        ends = {token: closing.index(token) + len(token) for token in specials if token.strip() and token in closing}
        if not ends:
            return closing[len(closing.rstrip()) :], self._eos, self._eos
        own = self._tokenizer.eos_token
        token = own if own in ends and between.startswith(closing[: ends[own]]) else min(ends, key=ends.__getitem__)
        return closing[ends[token] :], "", token

    @property
    def _eos(self) -> str:
        if not self._tokenizer.eos_token:
            raise ConfigError(f"the tokenizer of {self._tokenizer.name_or_path} has no token that ends a text.")
        return str(self._tokenizer.eos_token)

    def _check_messages(self, messages: list[Message], start: int, variables: dict[str, Any], text: str) -> None:
        """Refuse a message from `start` on that the template passes over in `text`, which it has made of `messages`.

        Its words may be there by chance, or be escaped, so a probe in its place has the last word.
        """
        *history, answer = messages
        for index, message in enumerate(history[start:], start):
            role = message["role"]
            kind = (role, index == 0)
            if role != ASSISTANT and (kind not in self._shown or message["content"].strip() not in text):
                probed = [*history[:index], {**message, "content": _PROBE}, *history[index + 1 :]]
                if _PROBE not in self._turn(probed, answer, variables).text:
                    raise ConfigError(f"the chat template leaves out the message of the role `{role}`. {_MEND} has it.")
                self._shown.add(kind)

    def _check_variables(self, history: list[Message], variables: dict[str, Any]) -> None:
        """Refuse tools or documents that the template passes over. Each is tried when it first comes."""
        for name in ("tools", "documents"):
            if name in variables and name not in self._shown:
                without = {key: value for key, value in variables.items() if key != name}
                if self._render(history, variables, is_prompt=True) == self._render(history, without, is_prompt=True):
                    raise ConfigError(f"the chat template leaves out `{name}`. {_MEND} has them, or take them out.")
                self._shown.add(name)

    def _check_answer(self, message: Message, written: str) -> None:
        """Refuse an answer of which the template has dropped a part."""
        if not _has_words(written, message["content"]):
            raise ConfigError(f"the chat template leaves out some of the assistant's text. {_MEND} keeps it.")
        for key in _REASONING:
            if not _has_words(written, str(message.get(key, ""))):
                raise ConfigError(f"the chat template leaves out the assistant's `{key}`. {_MEND} has it, or drop it.")
        calls = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
        if any(written.count(name) < count + message["content"].count(name) for name, count in calls.items()):
            raise ConfigError(f"the chat template leaves out the assistant's tool calls, or some. {_MEND} has them.")

    def _cannot_tell(self, prompt: str, whole: str, variables: dict[str, Any]) -> ConfigError:
        start = max(len(os.path.commonprefix([prompt, whole])) - 12, 0)  # noqa: RUF071
        can_switch = "enable_thinking" in self._source and "enable_thinking" not in self._variables | variables
        switch = " If the answers have no reasoning, try `chat_template_kwargs: {enable_thinking: false}`."
        return ConfigError(
            f"the assistant's tokens can't be told: the chat template's prompt for an answer has "
            f"{prompt[start:][:50]!r}, where this answer has {whole[start:][:50]!r}.{switch if can_switch else ''} "
            f"{_MEND} has {{% generation %}} around the answers."
        )

    @property
    def _source(self) -> str:
        return str(self._tokenizer.get_chat_template())

    @property
    def _has_tags(self) -> bool:
        return bool(_GENERATION.search(self._source))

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


def _has_words(written: str, text: str) -> bool:
    """Whether a template has written out `text`. It may change the blanks and signs between words."""
    return text.strip() in written or set(_WORD.findall(text)) <= set(_WORD.findall(written))
