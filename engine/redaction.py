"""Makes text fit to be stored, sent or shown: without secrets, without control codes, and of a bounded length.

`hide` is the one function that takes secrets out of a text. It finds them in three ways:

- by their place: a URL's login and query, and a value that follows a key for which `is_secret` holds;
- by their form, for the tokens of a few well-known services;
- by their value, once `note_secrets` has been told of it. Loading a config does that, so a password is also hidden
  where an error quotes it alone. These values are the process's, since an error can travel anywhere.

Helper processes import this module, so it imports nothing of the engine's.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "***"

_SHORTEST = 6  # A shorter secret may be a part of an ordinary word, or be one.
_LONGEST_NAME = 200
_LONGEST_MESSAGE = 10_000

# Keys, with their words in lower case and joined by `_`.
_PASSWORD_KEY = re.compile(r"(password|passwd|passphrase)s?$|(^|_)(db|mysql|redis|smtp|user|admin|login)_(pass|pw)$")
_SHORT_PASSWORD_KEY = re.compile(r"^pass$|(^|_)pwd$")  # Also a pass over the data, or the working directory.
_SECRET_KEY = re.compile(
    r"(^|_)(secrets?|credentials?|authorization|cookie|connection_string|webhook(_url)?|access_key_id"
    r"|(api|access|secret|private|account|license|subscription)_?keys?"
    r"|(api|access|auth|bearer|hf|hub|private|refresh|sas|secret|security|session)_?token)$"
    r"|^token$|^((basic|http|proxy)_)?auth$"
)
# Under these the value decides, since most are a `pad_token` or a `metric_key`.
_TOKEN_KEY = re.compile(r"_token$")
_OTHER_KEY = re.compile(r"(^|_)(key|sig|signature)$")
_LONG_WORD = re.compile(r"[\w.:/+=%-]{16,}")
_PATH = re.compile(r"[/~]|\.\.?(/|$)|[A-Za-z]:[\\/]")
_PHRASE = re.compile(r"[a-z]+(_[a-z]+)+")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{16,}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_MIXED = re.compile(r"(\d[A-Za-z]+){3}|[0-9a-f]{24}|[0-9A-F]{24}")
# A vocabulary's token, a reference to a variable, a template's field, a version, a float, or what is hidden already.
_PLACEHOLDER = re.compile(r"<.*>|\[.*\]|(\w+ )?\$?\{.*\}|\$\(.*|\$[A-Z_]+|[<>=~^]*\d+(\.\d+)+(e[-+]\d+)?|\*\*\*.*")

# A password may hold slashes and @, but `host:9000/run@2` has none. On the web, a user name alone is a token.
_URL_LOGIN = re.compile(
    r"(?<=://)[^/@\s:]*:(?!\d+/)([^@\s]{0,2000}(?:@[^/@\s]*)*)@|(?:(?<=http://)|(?<=https://))([^/@\s:]+)@"
)
_URL_QUERY = re.compile(r"(://[^\s?]{0,2000}\?)(?![?*.]|\w{0,8}[?*.]\w{0,8}(?:[\s'\"]|$))([^\s'\"]+)")  # No glob.
_LITERAL_PASSWORD = re.compile(r"(://[\w.%+-]*:)[^@\s/{}$'\"\\\[\]()]+@")
_CURL_LOGIN = re.compile(r"(\bcurl\b[^|;\n]{0,500}? (?:-u|--user)[ =]?['\"]?[^\s:'\"]+:)[^\s'\"$][^\s'\"]*")
_SERVICE_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{32,}"
    r"|hooks\.slack\.com/services/[\w/]{20,}|xox[abps]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}"
    r"|discord\.com/api/webhooks/[\w/-]{20,}|bot\d{6,}:[\w-]{16,}|(?<=Bearer )(?=[\w.~+/-]{0,99}\d)[\w.~+/=-]{12,})"
)
# `key: value`, `key=value`, `"key": "value"`, `os.environ["KEY"] = "value"`, `--key value` and `"--key", "value"`.
# The value is only looked ahead at, since it may hold the next pair.
_PAIR = re.compile(
    r"(?<![\w-])(?=[\w-]{0,80}?(?i:auth|cookie|credential|key|pass|pw|secret|sig|string|token|webhook))"
    r"(?P<flag>--)?(?P<key>[\w-]{1,80})"
    r"(?:(?:['\"]\]?)?(?:: str)?[ \t]*(?:=(?!=)|:)[ \t]*|(?(flag)(?:['\"],\s*(?=['\"])|[ \t]+)(?!['\"]?-)|(?!)))"
    r"(?=(?P<quote>['\"])(?P<quoted>[^'\"\n]{1,4000})(?P=quote)"
    r"|(?:(?:Bearer|Basic|[Tt]oken) )?(?P<bare>[^\s'\",;&(){}\[\]]{1,4000})(?![^\s'\",;&)}\]]))"
)

_known: dict[str, re.Pattern[str]] = {}  # Each spelling of a secret, longest first. It is replaced, never changed.


def is_secret_argument(words: Sequence[object], index: int) -> bool:
    """Whether the word at `index` of a command line is a secret, by the flag before it."""
    flag, word = words[index - 1] if index else None, words[index]
    is_flag = isinstance(flag, str) and re.fullmatch(r"--[\w-]+", flag) is not None
    return is_flag and not str(word).startswith("-") and is_secret(str(flag)[2:], word)


def is_secret(key: object, value: object) -> bool:
    """Whether `value` is a secret, given that it stands under `key`, which may be that of a config or a variable."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(key)).lower().rstrip("_0123456789")
    if not isinstance(value, str):
        return type(value) is int and _PASSWORD_KEY.search(words) is not None
    if not value or _PLACEHOLDER.fullmatch(value):
        return False
    if _PASSWORD_KEY.search(words) or _SECRET_KEY.search(words):
        return True
    if _SHORT_PASSWORD_KEY.search(words):
        return not _PATH.match(value) and (words != "pass" or not _is_plain_word(value))
    if not _LONG_WORD.fullmatch(value):
        return False
    if _TOKEN_KEY.search(words):
        return not _PHRASE.fullmatch(value)
    return _OTHER_KEY.search(words) is not None and _is_random(value)


def _is_random(value: str) -> bool:
    """Whether it has a long run of letters and digits that falls into shorter pieces than words are."""
    runs = _UNBROKEN.findall(value)
    return _MIXED.search(value) is not None or any(len(run) < 4 * len(_SYLLABLE.findall(run)) for run in runs)


def holds_credential(text: str) -> bool:
    """Whether `text` has a secret by its value or its form. `hide` also takes out what merely may be one."""
    return bool(secrets_in_urls(text)) or _hide_values(text, (), _SHORTEST) != text


def secrets_in_urls(text: str) -> list[str]:
    """The passwords of the URLs in `text`, and the signatures and tokens in their queries."""
    if "://" not in text:
        return []
    logins = [match[1] or match[2] for match in _URL_LOGIN.finditer(text)]
    fields = [field.partition("=") for match in _URL_QUERY.finditer(text) for field in match[2].split("&")]
    signed = [value for key, _, value in fields if is_secret(key, value) or key.lower().endswith(("sig", "signature"))]
    return [secret for secret in logins + signed if secret]


def note_secrets(secrets: Iterable[str]) -> None:
    """Have `hide` take these out of every text from now on."""
    global _known
    new = _patterns(secrets, shortest=1)
    if new:
        _known = _longest_first(_known | new)
        guard_tracebacks()


def note_environment(variables: Mapping[str, str]) -> None:
    """Note the secrets among `variables`. A plain word is passed over: it is an image's default, like `pytorch`."""
    found = [value for name, value in variables.items() if is_secret(name, value)]
    found += [secret for value in variables.values() for secret in secrets_in_urls(value)]
    note_secrets(secret for secret in found if not _is_plain_word(secret))


def hide(text: str, also: Iterable[str] = ()) -> str:
    """`text` with `***` for each secret in it. `also` are further values to hide, down to four characters."""
    text = _hide_values(text, also, shortest=4)
    if "=" in text or ":" in text or "--" in text:
        text = hide_in_urls(_hide_pairs(text, _is_unlike_prose))
    return text


def hide_in_source(text: str, also: Iterable[str] = (), *, has_bare_values: bool) -> str:
    """What `hide` does, for a source file. Only literals are replaced, so that expressions stay as they are.

    Args:
        text: The file's content.
        also: Further values to hide.
        has_bare_values: Whether a value needs no quotes, as in YAML or a shell script.
    """

    def is_literal(match: re.Match[str]) -> bool:
        if match["quoted"]:
            is_name_of_variable = re.fullmatch(r"[A-Z]+(_[A-Z]+)+", match["quoted"])
            return _is_unlike_prose(match) and not is_name_of_variable
        is_in_query = match.string[match.start() - 1 : match.start()] in ("?", "&")
        is_keyword = match["bare"].lower() in ("true", "false", "null", "none", "~", "|", ">", "$")
        return (has_bare_values and not is_keyword and not match["bare"].isdecimal()) or is_in_query

    text = _LITERAL_PASSWORD.sub(rf"\1{HIDDEN}@", text)
    return _hide_pairs(_hide_values(text, also, _SHORTEST, in_code=not has_bare_values), is_literal)


def hide_in_urls(text: str) -> str:
    """`text` without the logins and the queries of the URLs in it. Unlike `hide`, it never changes a local path."""
    if "://" not in text:
        return text
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(f"{HIDDEN}@", text))


def has_hidden_login(text: str) -> bool:
    """Whether `text` has a URL from which `hide_in_urls` has taken something."""
    return "://" in text and (f"://{HIDDEN}@" in text or f"?{HIDDEN}" in text)


def _hide_values(text: str, also: Iterable[str], shortest: int, *, in_code: bool = False) -> str:
    """Replace the noted secrets, those of `also`, and the tokens of well-known services.

    In code a plain word counts only as a whole string, since it may be the name of a module too.
    """
    patterns = _longest_first(_known | _patterns(also, shortest)) if also else _known
    for spelling, pattern in patterns.items():
        if spelling in text and in_code and _is_plain_word(spelling):
            text = re.sub(rf"(?<=['\"]){spelling}(?=['\"])", HIDDEN, text)
        elif spelling in text:
            text = pattern.sub(HIDDEN, text)
    text = _CURL_LOGIN.sub(rf"\1{HIDDEN}", text) if "curl" in text else text
    return _SERVICE_TOKEN.sub(HIDDEN, text)


def _hide_pairs(text: str, is_value: Callable[[re.Match[str]], bool]) -> str:
    """Replace the value of each `key=value` that is a secret, of those for which `is_value` holds."""
    parts = []
    done = 0
    for match in _PAIR.finditer(text):
        group = "quoted" if match["quoted"] else "bare"
        if match.start() >= done and is_value(match) and is_secret(match["key"], match[group]):
            parts += [text[done : match.start(group)], HIDDEN]
            done = match.end(group)
    return "".join([*parts, text[done:]])


def _patterns(secrets: Iterable[str], shortest: int) -> dict[str, re.Pattern[str]]:
    """A pattern for each way in which a URL, JSON or `repr` may spell the secrets."""
    spellings = set()
    for secret in secrets:
        raw = secret.encode(errors="replace")
        spellings |= {secret, unquote(secret), quote(raw), quote(raw, safe=""), quote_plus(raw)}
        spellings |= {json.dumps(secret)[1:-1], repr(secret)[1:-1], re.sub(r"^(Bearer|Basic|Token) ", "", secret)}
        spellings.add(secret.strip())
    return {each: _pattern(each) for each in spellings if len(each) >= shortest and HIDDEN not in each}


def _pattern(spelling: str) -> re.Pattern[str]:
    """A plain word or a short secret matches only whole. One that is both matches only between quotes."""
    text, is_short, is_word = re.escape(spelling), len(spelling) < _SHORTEST, _is_plain_word(spelling)
    if is_short and (is_word or len(spelling) < 4):
        return re.compile(rf"(?<=['\"]){text}(?=['\"])")
    return re.compile(rf"(?<!\w){text}(?!\w)" if is_short or is_word else text)


def _longest_first(patterns: dict[str, re.Pattern[str]]) -> dict[str, re.Pattern[str]]:
    """One secret may be a part of another, whose rest would then show."""
    return dict(sorted(patterns.items(), key=lambda item: (-len(item[0]), item[0])))


def _is_plain_word(text: str) -> bool:
    return len(text) < 12 and (text.isalpha() or text.isdecimal())


def _is_unlike_prose(pair: re.Match[str]) -> bool:
    """Whether a pair's value may be a credential. In a sentence, what follows "token:" is mostly a word or a number."""
    if pair["quoted"]:
        return len(pair["quoted"]) >= _SHORTEST or "pass" in pair["key"].lower()
    if pair[0].endswith("=") and re.search("(?i)passw|pwd", pair["key"]):  # As in a connection string.
        return pair["bare"].rpartition(".")[2].lower() not in (pair["key"].lower(), "none")
    return len(pair["bare"]) >= _SHORTEST and all(re.search(kind, pair["bare"]) for kind in (r"\d", "[A-Za-z]"))


# Text of unknown origin


def escape(text: str, keep: str = "") -> str:
    """`text` with its control codes spelled out as Python does, but for those in `keep`."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in keep else repr(each)[1:-1] for each in text)


def shorten(text: str, limit: int) -> str:
    """`text` in `limit` characters at most. The middle goes, since an error's last words often matter most."""
    if len(text) <= limit:
        return text
    end = (limit - 40) // 2
    return f"{text[:end]} [{len(text) - 2 * end:,} characters left out] {text[-end:]}"


def safe_line(text: str, limit: int = 1000) -> str:
    """`text` for use inside one line of a log: hidden, escaped and cut."""
    return shorten(escape(hide(text)), limit)


def safe_lines(text: str) -> str:
    """A whole message for a terminal or a log. It keeps its line breaks and tabs, and each line is cut by itself."""
    text = escape(hide(text), keep="\n\t")
    if len(text) <= _LONGEST_MESSAGE:
        return text
    return "\n".join(shorten(line, _LONGEST_MESSAGE) for line in text.split("\n"))


def safe_message(text: str) -> str:
    """An error's message, which may quote any amount of data: as `safe_lines` gives it, but cut as a whole."""
    return shorten(escape(hide(text), keep="\n\t"), _LONGEST_MESSAGE)


def safe_name(name: str) -> str:
    """A metric's or a sample's name, hidden and cut. If that changes it, a checksum keeps it apart from others."""
    hidden = hide(name)
    if hidden == name and len(name) <= _LONGEST_NAME:
        return name
    # A password stays out of the checksum too, against which guesses could be tried.
    rest = _URL_LOGIN.sub("", _hide_values(name, (), _SHORTEST))
    return f"{hidden[: _LONGEST_NAME - 10]} {checksum_of(rest)}"


def are_safe_names(names: Collection[Any]) -> bool:
    """Whether `safe_name` would leave them all. For a whole record it is much quicker than asking for each."""
    joined = " ".join(map(str, names))
    is_short = len(joined) <= _LONGEST_NAME or max(map(len, map(str, names))) <= _LONGEST_NAME
    return is_short and hide(joined) == joined


def checksum_of(text: str) -> str:
    """Eight hexadecimal digits that tell one name from another."""
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def safe_traceback(error: BaseException) -> str:
    """What Python would print for `error` and its causes, with each message hidden, escaped and cut."""
    return "".join(map(safe_message, traceback.format_exception(error)))


def guard_tracebacks() -> None:
    """Have the traceback of an uncaught error printed by `safe_traceback`, in any thread, if that changes it.

    Any other error still goes to the hook that was there. The error itself is not changed, so code that catches it
    finds what was raised.
    """
    if not isinstance(sys.excepthook, _Guard):
        sys.excepthook = _Guard(sys.excepthook)
    if not isinstance(threading.excepthook, _ThreadGuard):
        threading.excepthook = _ThreadGuard(threading.excepthook)


@dataclass(frozen=True)
class _Guard:
    """A `sys.excepthook` in front of another."""

    usual: Callable[..., Any]

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not _print_if_unsafe(error):
            self.usual(kind, error, trace)


@dataclass(frozen=True)
class _ThreadGuard:
    """A `threading.excepthook` in front of another."""

    usual: Callable[..., Any]

    def __call__(self, failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value is None or not _print_if_unsafe(failure.exc_value):
            self.usual(failure)


def _print_if_unsafe(error: BaseException) -> bool:
    """Print the safe form of a traceback if it is not the usual one, and return whether that is so."""
    safe = safe_traceback(error)
    if safe == "".join(traceback.format_exception(error)):
        return False
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Python would answer with the usual form.
        sys.stderr.write(safe)
    return True
