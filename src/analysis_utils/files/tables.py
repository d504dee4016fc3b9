"""A table as a file holds it: what its names say, and its cells as numbers or labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from analysis_utils import progress, wording
from analysis_utils.errors import InputError
from analysis_utils.files.sources import Source, check_size
from analysis_utils.privacy import hidden_cells, may_name_a_secret, redacted_names
from analysis_utils.runs import Note, remark_of

IsHeader = Callable[[list[str]], bool]
_GROUPED = {
    ",": r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?",
    ".": r"[+-]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?",
}
REMARK = r"\( {0,3}[-+±]?[\d.]{1,12} ?[%x×]\)"
"""What may follow a number: its spread, or how it compares, as in 612 (1.05x)."""
_WITH_UNIT = rf"^([-+\d.,' eE]*\d) ?([A-Za-zµμ/]{{1,12}})(?:(?: |<br ?/?>)?{REMARK})?$"
_PLAIN_COUNT = r"[0-9]+"
_PLAIN_NUMBER = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_LONGEST_LABEL = 1000
BLANKS = {"", "-", "--", "\u2013", "\u2014", "none", "null", "nan", "na", "n/a", "<nil>"}


@dataclass
class Table:
    cells: pd.DataFrame
    """Indexed by line; by row, from 1, where the format has no lines."""
    notes: list[str] = field(default_factory=list)
    header_line: int | None = None
    open_end: str | None = None
    """The column in whose last cell the file stops, with no line end after it."""
    titles: dict[int, list[str]] = field(default_factory=dict)
    """By the line of each header, the lines of text above it."""
    footer: list[str] = field(default_factory=list)
    carried: pd.DataFrame | None = None
    """Further columns of the same rows, which a reader keeps but does not interpret."""

    def __post_init__(self) -> None:
        # Readers make labels of a column's words. The mark goes first, since a unit comes last.
        if private := redacted_names(self.cells.columns.astype(str)):
            names = {old: "#{2} {0}".format(*new.rpartition(" #")) for old, new in private.items()}
            self.cells = self.cells.rename(columns=names)
        # Once a column such as api_key has become the groups' names, nothing shows what they are.
        for name in filter(may_name_a_secret, self.cells.columns.astype(str)):
            texts = self.cells[name].map(str, na_action="ignore")
            if hidden := hidden_cells(name, texts.dropna().unique()):
                self.cells = self.cells.assign(**{name: texts.replace(hidden)})


def check_names(source: Source, names: Sequence[str], line: int | None = None) -> None:
    check_size(source, 0, len(names), line)
    if repeated := sorted(name for name, n in Counter(filter(None, names)).items() if n > 1):
        raise source.error(f"two columns are called {wording.listing(repeated)}.", line)


def labels(cells: pd.Series) -> pd.Series:
    """A column as short texts, empty where a cell is. It undoes the quote of `outputs.to_csv`."""
    codes, values = pd.factorize(_hashable(cells))
    texts = [wording.cut(str(value).strip(), _LONGEST_LABEL) for value in values]
    texts = [text[1:] if text[:2] in ("'=", "'+", "'-", "'@") else text for text in texts]
    return pd.Series(np.array([*texts, ""], object)[codes], cells.index, name=cells.name)


def one_line(name: str) -> str:
    """Markdown breaks a long name with <br>."""
    return re.sub(r"(?i) ?<br ?/?> ?", " ", name).strip()


def is_blank(cells: pd.Series) -> pd.Series:
    return labels(cells).astype(str).str.lower().isin(BLANKS)


def one_spelling(texts: pd.Series) -> pd.Series:
    """FP16 and fp16 as the commoner of the two."""
    spellings: dict[str, str] = {}
    by_count = texts.value_counts().index
    return texts.map({text: spellings.setdefault(_folded(text), text) for text in by_count})


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def split_units(cells: pd.Series) -> tuple[pd.Series, pd.Series | None]:
    """From cells such as "1.2 ms", the numbers' texts and the units; None if they have none."""
    if cells.dtype.kind in "iuf" or not labels(cells.head(100)).str.match(_WITH_UNIT).any():
        return cells, None
    text = labels(cells).astype(str)
    units = text.str.replace(_WITH_UNIT, r"\2", regex=True).where(text.str.match(_WITH_UNIT))
    return text.str.replace(_WITH_UNIT, r"\1", regex=True), units


def _hashable(cells: pd.Series) -> pd.Series:
    return cells.map(str, na_action="ignore") if cells.dtype == object else cells


def numbers(cells: pd.Series, source: Source, whole: bool = False) -> pd.Series:
    """A column as floats, NaN where a cell holds no number.

    The column as a whole decides whether a comma marks decimals or thousands. With `whole`,
    the values are counts, so "4,096" and "4.096" can only be thousands.
    """
    if cells.dtype.kind in "iuf":
        return pd.Series(cells.to_numpy(float, na_value=np.nan), cells.index)
    text = labels(cells).astype(str)
    if not text.str.fullmatch(_PLAIN_COUNT if whole else _PLAIN_NUMBER).all():
        text = _as_plain_numbers(text, source, whole)
    # pandas' own parser is not exact, and crashes on an exponent of many digits.
    return pd.Series(text.to_numpy(object).astype(float), cells.index)


def _as_plain_numbers(text: pd.Series, source: Source, whole: bool) -> pd.Series:
    text = text.str.normalize("NFKC")
    text = text.str.replace(
        r"^(?:tensor|np\.\w+)\(([^,)]*).*\)$", r"\1", regex=True
    )  # as repr prints
    text = text.str.replace(rf"{REMARK}$|(?:±|\+/?-).*", "", regex=True)
    text = text.str.replace("[ '\u2019]", "", regex=True).str.replace("−", "-")
    if whole:
        grouped = text.str.fullmatch(r"[1-9]\d{0,2}(?:[.,]\d{3})+")
        # "256.000" is a size that was printed as a float, if all are printed that way.
        if not text[text != ""].str.fullmatch(r"\d+\.000").all():
            text = text.mask(grouped, text.str.replace("[.,]", "", regex=True))
    numeric = text[text.str.fullmatch(r"[+-]?[\d.,]+(?:[eE][+-]?\d+)?")]
    with_comma = numeric[numeric.str.contains(",")]
    if not with_comma.empty:
        if not with_comma.str.fullmatch(_GROUPED[","]).all():
            grouped = text.str.fullmatch(_GROUPED["."])
            text = text.mask(grouped, text.str.replace(".", "")).str.replace(",", ".")
        elif numeric.str.contains(r"\.|,.*,").any():
            text = text.str.replace(",", "")
        else:
            raise source.error(
                f"in {with_comma.iloc[0]!r} (column {text.name}) the comma may mark decimals or "
                "thousands. Save the table with decimal points and no thousands separators.",
                with_comma.index[0],
            )
    return text.where(text.str.fullmatch(_PLAIN_NUMBER), "nan")


SECONDS_PER = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "millis", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["us", "µs", "μs", "usec", "micros", "microsecond", "microseconds"], 1e-6),
    **dict.fromkeys(["ns", "nsec", "nanos", "nanosecond", "nanoseconds"], 1e-9),
}


def words(name: str) -> list[str]:
    """The words of a column's name: "Time (us)", "time_us" and "timeUs" are all alike."""
    name = unicodedata.normalize("NFKC", name)
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def key(name: str) -> str:
    return "".join(words(name))


ReadOne = Callable[[Source], tuple[pd.DataFrame, list[str]]]


def join_files(
    sources: list[Source], read_one: ReadOne, skip_bad: bool = False
) -> tuple[pd.DataFrame, list[str]]:
    """The tables under one another, with a `file` column, and each note under its files' names."""
    if len(sources) == 1:
        return read_one(sources[0])
    tables, refusals = [], []
    files_of: dict[str, list[str]] = {}
    namesakes = Counter(source.name for source in sources)
    for source in progress.shown(sources, "Reading", "file"):
        try:
            table, notes = read_one(source)
        except InputError as error:
            if not skip_bad:
                raise
            refusals.append(error)
            continue
        folder = f"{Source(source.path.parent).name}/" if namesakes[source.name] > 1 else ""
        tables.append(table.assign(file=folder + source.name))
        for note in notes:
            files_of.setdefault(note, []).append(folder + source.name)
    if not tables:
        raise refusals[0]
    notes = [_under_names(note, files) for note, files in files_of.items()]
    return pd.concat(tables, ignore_index=True), notes + [f"Skipped {error}" for error in refusals]


def _under_names(note: str, files: list[str]) -> str:
    remark = remark_of(note)
    in_all = replace(remark, dropped_rows=remark.dropped_rows * len(files))
    return Note(f"{wording.listing(files, limit=4)}: {note}", in_all)
