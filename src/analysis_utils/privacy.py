"""Removing secrets and home folders from text that came from a user's file.

`redact` is the only judge of what is private. It is applied where such text enters something that
may be shared: to a whole `Run` as it is loaded, to every `InputError`, and to a text before it is
cut short, since half a secret may no longer look like one.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

REMOVED = "***"

_SECRET_ENDING = re.compile(
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie"
    r"|(?:api|access|secret|private|account|auth|license|[_-])key|(?-i:_(?:PASS|PWD|AUTH|PAT)))"
    r"(?:[_-]?(?:id|\d+))?$",
    re.IGNORECASE,
)
_HARMLESS_ENDING = re.compile(
    r"(?<![a-z])(?:(?:per|first|next|inter|[be]os|pad|unk)[ _-]?token|(?:sort|cache)_key)(?:_id)?$",
    re.IGNORECASE,
)
"""Such as that of time_to_first_token."""
_MEASUREMENT = re.compile(r"[\d\s.,x×()+-]*[a-zµ/]{0,3}")

# In each pattern, the group `secret` is what goes. A quoted value may hold spaces.
_VALUE = r"""(?:\\?["'](?P<quoted>[^"'\n]*?)(?=\\?["']|$)|(?P<secret>[^\s"']+))"""
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80}+)"
_NAMED_VALUES = [
    re.compile(rf"""{_NAME}(?=\\?["']?\]?[ \t]*(?::|=>?)[ \t]*b?{_VALUE})"""),
    re.compile(rf"""(?<![\w-])--(?P<name>[\w-]{{1,80}}+)(?=["',]*[ \t]+(?!--){_VALUE})"""),
    re.compile(
        rf"(?<![\w.-])(?P<name>[A-Z]+(?:_[A-Z\d]+){{1,9}}+)(?=[ \t.]+(?:is )?(?=\S*\d)\b{_VALUE})"
    ),
]
_KNOWN_TOKENS = [
    r"(?:hf|api_org|gh[pousr]|github_pat|gsk|r8|npm|wandb_v1)_(?=\w*[A-Z\d])\w{20,}",
    r"(?:sk|rk|pk|glpat|nvapi|pypi|xai|xox[a-z])[-_](?=[\w-]*[A-Z\d])[\w-]{16,}",
    r"(?:AKIA|ASIA)[A-Z\d]{16}",
    r"(?:AIza|ya29\.)[\w-]{30,}",
    r"eyJ[\w-]{8,}(?:\.[\w-]*){1,2}",
    r"(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z))",
]
_SECRETS = [
    re.compile(r"""://(?P<secret>[^\s/:]{1,80}:(?!\d+/)[^\s"'<>]{1,200}|[^\s/"'<>]{1,500})@"""),
    re.compile(r"""[?&#][\w.%\[\]-]{1,80}+=(?P<secret>[^\s&#"'<>]*[^\s&#"'<>.,;:)])"""),
    re.compile(
        r"""(?i)(?:authorization|cookie)\\?["']?\]?[ \t]*[:=][ \t]*b?\\?["']?"""
        r"""(?P<secret>[^\n"'\\]*[^\s"'\\])"""
    ),
    re.compile(r"\b(?:[Bb]earer|Basic|Token)[ \t]+(?P<secret>(?=[\w.~+/-]*[\d=])[\w.~+/=-]{6,})"),
    re.compile(r"""(?<![\w-])(?:-u|--user)[ =]["']?(?P<secret>[^\s:"']+:[^\s"']+)"""),
    re.compile(r"\b(?:wandb|huggingface-cli|hf auth) login(?: --\S+)* (?P<secret>\w{6,})"),
    re.compile(r"hooks\.slack\.com/\w+/(?P<secret>[\w/]+)"),
    re.compile(rf"(?<![A-Za-z\d])(?P<secret>{'|'.join(_KNOWN_TOKENS)})"),
]
_FOLDER = r"""[^\s/\\"':;,()<>]+"""
_HOMES = [
    # Clusters mount them anywhere, as in /gpfs/home1/ada. The path of a URL is no folder.
    re.compile(
        rf"(?:(?<![\w./~*\]-])(?<!:(?=//))|(?<=file://)|(?<=\s-[IL]))"
        rf"(?P<secret>(?:/{_FOLDER}){{0,4}}?/(?:homes?\d*(?:/[a-z\d](?=/))?|Users)/{_FOLDER}"
        rf"|/root(?=/))"
    ),
    re.compile(r"""(?i)\b(?P<secret>[a-z]:[\\/]+Users[\\/]+(?:[^\\/"'\n]{1,40}(?=[\\/])|\w+))"""),
]


class _Span(NamedTuple):
    start: int
    end: int
    stand_in: str


def is_secret_name(name: str) -> bool:
    """Whether a variable, a header or a column of this name holds a secret."""
    return bool(_SECRET_ENDING.search(name[-40:]) and not _HARMLESS_ENDING.search(name[-40:]))


def hidden_apart(values: Iterable[object]) -> dict[str, str]:
    """For the cells of a column with a secret's name: what stands in for each, but for numbers."""
    secrets = [v for v in values if isinstance(v, str) and not _MEASUREMENT.fullmatch(v)]
    return _apart({text: (REMOVED, [text]) for text in secrets if not _is_removed(text)})


def redact(text: str) -> str:
    """The text without its private parts. Redacting it again changes nothing."""
    return _split(text)[0]


def redact_apart(texts: Iterable[str]) -> dict[str, str]:
    """For each of these texts that changes, its redacted form. No two become the same.

    Texts that would become the same get a mark, as in "/v1?model=*** #5f1c". The mark depends only
    on the removed parts in which they differ, so two runs give one group the same name.
    """
    return _apart({text: _split(text) for text in texts})


def _apart(parts: dict[str, tuple[str, list[str]]]) -> dict[str, str]:
    alike: dict[str, dict[str, list[str]]] = {}
    for text, (clean, removed) in parts.items():
        alike.setdefault(clean, {})[text] = removed
    found = {}
    for clean, removed_from in alike.items():
        marks = _marks(removed_from) if len(removed_from) > 1 else {}
        for text in removed_from.keys() - {clean}:
            found[text] = f"{clean} #{marks[text]}" if marks else clean
    return found


def _marks(removed_from: dict[str, list[str]]) -> dict[str, str]:
    """As short as they can be, since a long digest would let a reader test a guessed password."""
    shared = set.intersection(*(set(enumerate(parts)) for parts in removed_from.values()))
    digests = {}
    for text, parts in removed_from.items():
        own = [part for place, part in enumerate(parts) if (place, part) not in shared]
        digests[text] = hashlib.sha256(ascii(own).encode()).hexdigest()
    length, distinct = 4, len(set(digests.values()))
    while len({digest[:length] for digest in digests.values()}) < distinct:
        length += 1
    return {text: digest[:length] for text, digest in digests.items()}


def _split(text: str) -> tuple[str, list[str]]:
    """The redacted text, and the parts that were removed."""
    kept, removed, done = [], [], 0
    for start, end, stand_in in sorted(_spans(text), key=lambda span: (span.start, -span.end)):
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
    for pattern in _NAMED_VALUES:
        for found in pattern.finditer(text):
            group = "secret" if found["secret"] else "quoted"
            is_in_a_url = text[found.start() - 1 : found.start()] in ("?", "&")
            name = text[max(found.start() - 8, 0) : found.end()]  # "first token" is one name
            if is_secret_name(name) and not is_in_a_url and found[group]:
                spans.append(_Span(*found.span(group), REMOVED))
    return [span for span in spans if not _is_removed(text[span.start : span.end])]


def _is_removed(part: str) -> bool:
    return re.fullmatch(r"\*\*\*(?:\W*| #[\da-f]+)", part) is not None
