"""Removing secrets and home folders from text that came from a user's file.

This module is the only judge of what is private. It is asked where such text enters something that
may be shared: for a whole `Run` as it is loaded, for every `InputError`, and for a text before it
is cut short, since half a secret may no longer look like one.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

REMOVED = "***"
LONGEST_SECRET = 4000

# Names. A sure one always holds a secret. A doubtful one, such as model_key, does if its value
# looks random.
_SURE_NAME = re.compile(
    r"(?:[\w-]token|secrets?|passw(?:or)?ds?|passphrase|credentials?|authorization|cookie"
    r"|(?:api|access|secret|private|account|auth|license|subscription)[ _-]?keys?(?: provided)?"
    r"|(?-i:(?<![A-Z])(?:TOKEN|SECRET|PASSWORD)(?:_[A-Z\d_]+)?|_(?:KEY|PASS|PWD|AUTH|PAT)|\bPwd))"
    r"(?:[_-]?(?:id|\d+))?$",
    re.IGNORECASE,
)
_DOUBTFUL_NAME = re.compile(r"(?:token|(?<![a-z])(?:keys?|auth|pass|pwd))$", re.IGNORECASE)
_HARMLESS_NAME = re.compile(
    r"(?<![a-z])(?:per|first|next|inter|[be]os|pad|unk)[ _-]?token(?:_id)?$", re.IGNORECASE
)
_RANDOM = re.compile(r"(?=[A-Za-z\d]{7})(?:[A-Za-z]+\d|\d+[A-Za-z])|[A-Za-z\d]{16}")
_MEASUREMENT = re.compile(r"(?:\d{1,6}(?:\.\d+)?(?!\d)[\sx×,;)]*)+[a-zµ/]{0,3}|None|null|")

# A value stands in brackets, as in SecretStr('a') or ['a', 'b']; in quotes; or before a space.
_VALUE = re.compile(
    r"""(?:\w*[(\[](?P<bracketed>[^)\]\n]{1,2000})"""
    r"""|b?\\?["'](?P<quoted>(?! )[^"'\n]*?)(?=\\?["']|$)|(?P<bare>[^\s"']+))"""
)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80}+)"
# Each of these ends where the name's value begins.
_BEFORE_A_VALUE = [
    re.compile(rf"""{_NAME}(?:\\?["']?\]?[ \t]*+(?:: ?str ?=|:|=>?)|[ \t]++\.{{3,}}+)[ \t]*"""),
    re.compile(rf"""\(b?["']{_NAME}["'], ?"""),  # a header, as a pair
    re.compile(rf"""{_NAME}["'],\s*+["']value["']: ?"""),  # Kubernetes' variables
    re.compile(rf"configure set {_NAME} ++"),
    re.compile(r"""(?<![\w-])(?P<name>--[\w-]{1,80}+)["',]*+[ \t]++(?!--)"""),
    re.compile(r"(?<![\w.-])(?P<name>[A-Z]++(?:_[A-Z\d]++){1,9}+)\s++(?:is )?(?=\S{0,80}\d)"),
]

_KNOWN_TOKENS = [
    r"(?:hf|api_org|gh[pousr]|github_pat|gsk|r8|npm|wandb_v1)_(?=\w{0,40}[A-Z\d])\w{20,}",
    r"(?:sk|rk|pk|glpat|nvapi|pypi|xai|xox[a-z])[-_](?=[\w-]{0,40}[A-Z\d])[\w-]{16,}",
    r"(?:AKIA|ASIA)[A-Z\d]{16}",
    r"(?:AIza|ya29\.)[\w-]{30,}",
    r"eyJ[\w-]{8,}(?:\.[\w-]*){1,2}",
    r"(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z))",
]
_GAP = r"""["', ]+"""
"""Between two words of a command, be it a line or a list."""
# In each of these patterns, the group `secret` is what goes.
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        # A URL's user and password, then its query values.
        r""":\\?/\\?/(?P<secret>[^\s/:]{1,80}:(?!\d+\\?/)[^\s"'<>]{1,100}|[^\s/"'<>]{1,500})@""",
        r"""[?&#][\w.%\[\]-]{1,80}+=(?P<secret>[^\s&#"'<>]*[^\s&#"'<>.,;:)])""",
        # Headers, whose values hold spaces.
        r"""(?i)(?:authorization|cookie)\\?["']?\]?[ \t]*[:=][ \t]*b?\\?["']?"""
        r"""(?P<secret>[^\n"'\\]*[^\s"'\\])""",
        r"\b(?:[Bb]earer|Basic|Token)[ \t]+(?P<secret>(?=[\w.~+/-]{0,80}[\d=])[\w.~+/=-]{6,})",
        # Commands that take a secret by position, or after a flag of one letter.
        rf"""(?<![\w-])(?:-u|--user)(?:=|{_GAP})(?P<secret>[^\s:"']+:[^\s"']+)""",
        rf"""\b(?:login|sshpass|mysql)\b[^\n]{{0,200}}?["' ]-p(?:{_GAP})?(?P<secret>[^\s"']+)""",
        rf"\b(?:wandb|huggingface-cli|auth){_GAP}login(?:{_GAP}--[\w-]+)*{_GAP}(?P<secret>\w{{6,}})",
        r"""\bauth=\w*\((?P<secret>[^)\n]+)""",
        r"(?<![\w/:.@-])(?P<secret>[\w.-]{1,80}:[^\s/:@]{1,200})@[a-z][\w-]{0,80}(?:\.[\w-]+){0,9}(?::\d|/)",
        r"/bot\d+:(?P<secret>[\w-]{30,})",
        r"hooks\.slack\.com/\w+/(?P<secret>[\w/]+)",
        rf"(?<![A-Za-z\d])(?P<secret>{'|'.join(_KNOWN_TOKENS)})",
    )
]

_FOLDER = r"""[^\s/\\"':;,()<>]+"""
_STARTS_A_PATH = r"(?:(?<![\w./~*\]-])(?<!:(?=//))|(?<=file://)|(?<=\s-[IL]))"
"""The path of a URL is no folder."""
_OWN_HOME = os.path.expanduser("~").rstrip("/")  # noqa: PTH111 (Path's raises if there is none)
_SORTED = rf"(?:(?:/{_FOLDER})?/(?P<initial>\w)(?=/(?P=initial))|/[A-Z\d]+(?=/{_FOLDER}/))?"
"""Clusters sort homes by initial, number or domain: /home/lab/a/ada, /home1/09123/ada."""
_HOME_FORMS = [
    rf"(?:/{_FOLDER}){{0,4}}?/(?:[a-z]*homes?\d*|Users|user(?=/\w/)){_SORTED}/{_FOLDER}",
    rf"(?:/{_FOLDER}){{0,4}}?/(?:users/(?=[a-z])|home-){_FOLDER}(?=/)",
    rf"(?:/root|/u/{_FOLDER})(?=/)",
    *([rf"{re.escape(_OWN_HOME)}(?![\w.-])"] if _OWN_HOME.count("/") > 1 else []),
]
_HOMES = [
    *(re.compile(rf"{_STARTS_A_PATH}(?P<secret>{form})") for form in _HOME_FORMS),
    re.compile(r"""(?i)\b(?P<secret>[a-z]:[\\/]+Users[\\/]+(?:[^\\/"'\n]{1,40}(?=[\\/])|\w+))"""),
]
_ONLY_FIGURES = re.compile(r"[\d :.,+()%±TZ-]*")
"""Such as a timestamp, which no pattern above matches. A table may have another on every row."""


class _Span(NamedTuple):
    start: int
    end: int
    stand_in: str


def redact(text: str) -> str:
    """The text without its private parts. Redacting it again changes nothing."""
    return _split(text)[0]


def may_name_a_secret(name: str) -> bool:
    end = name[-60:]
    is_alike = _SURE_NAME.search(end) or _DOUBTFUL_NAME.search(end)
    return bool(is_alike and not _HARMLESS_NAME.search(end))


def is_secret(name: str, value: str) -> bool:
    """For a variable, a header, a flag or a column of this name."""
    if not may_name_a_secret(name) or _is_removed(value):
        return False
    if "passw" not in name.lower() and _MEASUREMENT.fullmatch(value):
        return False
    return bool(_SURE_NAME.search(name[-60:]) or _RANDOM.search(value))


def redacted_names(texts: Iterable[str]) -> dict[str, str]:
    """For each of these names that holds something private, what to call it instead.

    A mark keeps names apart, as in "/v1?model=*** #5f1c". It follows from what was removed, so two
    runs give one group the same name, and two groups different ones.
    """
    parts = {text: _split(text) for text in texts}
    return _marked({text: split for text, split in parts.items() if split[1]})


def hidden_cells(name: str, values: Iterable[str]) -> dict[str, str]:
    """The same for the cells of a column, whose name may say that they are secrets."""
    return _marked({value: (REMOVED, [value]) for value in values if is_secret(name, value)})


def _marked(parts: dict[str, tuple[str, list[str]]]) -> dict[str, str]:
    """A mark is short, and leaves a URL's password out, so that no guess can be tested against it.

    Only names that would still be the same get a longer one, of all that they lost.
    """

    def marked(clean: str, removed: list[str], length: int) -> str:
        return f"{clean} #{hashlib.sha256(ascii(removed).encode()).hexdigest()[:length]}"

    names = {
        text: marked(clean, [p.partition(":")[0] if f"/{p}@" in text else p for p in removed], 4)
        for text, (clean, removed) in parts.items()
    }
    uses = Counter(names.values())
    return {
        text: name if uses[name] == 1 else marked(*parts[text], 8) for text, name in names.items()
    }


def _split(text: str) -> tuple[str, list[str]]:
    """The redacted text, and the parts that were removed."""
    if _ONLY_FIGURES.fullmatch(text):
        return text, []
    kept, removed, done = [], [], 0
    # In a repr, "\\n" parts two words as a line's end does. In a Windows path it does not.
    readings = {text, re.sub(r"\\[nrt]", " \n", text)}
    spans = [span for reading in readings for span in _spans(reading)]
    for start, end, stand_in in sorted(spans, key=lambda span: (span.start, -span.end, span)):
        if start >= done:
            kept += [text[done:start], stand_in]
        if end > done:
            removed.append(text[start:end])
            done = end
    return "".join(kept) + text[done:], removed


def _spans(text: str) -> list[_Span]:
    spans = []
    for patterns, stand_in in ((_SECRETS, REMOVED), (_HOMES, "~")):
        for pattern in patterns:
            spans += [_Span(*found.span("secret"), stand_in) for found in pattern.finditer(text)]
    for pattern in _BEFORE_A_VALUE:
        spans += _values_of_secret_names(text, pattern)
    return [span for span in spans if not _is_removed(text[span.start : span.end])]


def _values_of_secret_names(text: str, pattern: re.Pattern[str]) -> list[_Span]:
    spans, done = [], 0
    for found in pattern.finditer(text):
        # The word before may belong to the name, as in "first token" and "API key".
        before = text[max(found.start("name") - 8, 0) : found.start("name")]
        name, is_in_a_url = before + found["name"], before.endswith(("?", "&"))
        if found.end() < done or is_in_a_url or not may_name_a_secret(name):
            continue
        if value := _VALUE.match(text, found.end(), found.end() + LONGEST_SECRET):
            way = value.lastgroup or 0
            if is_secret(name, value[way]):
                spans.append(_Span(*value.span(way), REMOVED))
                done = value.end()
    return spans


def _is_removed(part: str) -> bool:
    return re.fullmatch(r"\*\*\*(?:\W*| #[\da-f]+)", part) is not None
