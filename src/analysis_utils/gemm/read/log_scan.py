"""The records in a stretch of a sweep log. Python sees only those that are out of the ordinary.

Records are cut at their markers and not at line ends: processes that share a log glue lines.
"""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis_utils.gemm.shapes import Columns, take

THROUGHPUT, ELAPSED, HEADER = (
    b"Throughput (in TFLOP/s) for ",
    b"Elapsed time for ",
    b"num_attention",
)
LABEL = ["op", "batch", "first", "second", "third", "fold"]
_SAMPLE = 2**14
_MARKERS = [THROUGHPUT, ELAPSED, HEADER]
_SHAPE = r"(?<![\dx])(\d{1,15}(?:x\d{1,15}){2,3})(?:, ?[bB]=(\d{1,15}))?"
_VALUE = r"([-+]?(?:\d++(?:\.\d*+)?+(?:[eE][-+]?\d++)?+|nan|inf))(?![.,]?\d|\.\D*+\d|x\d)"
_RECORD = re.compile(rf"{_SHAPE}\)?: *+{_VALUE}", re.ASCII)
PROFILED = re.compile(rf"{_SHAPE}: *+{_VALUE} ?TF/s", re.ASCII)
# `_RECORD` as the scripts print it, in a form that Arrow's engine matches in one pass.
_ORDINARY = (
    r"^(?P<op>[a-zA-Z_][\w ]*\(|)(?P<shape>\d+x\d+x\d+(?:x\d+)?)(?:, b=(?P<fold>\d+))?\)?: "
    r"(?P<value>\d+\.\d+)$"
)
_PROFILED_START = re.compile(r"\dx\d{1,15}, ?B=")
_CONFIGURATION = r"^_heads: (?P<heads>\d{1,15}), hidden_size: (?P<hidden_size>\d{1,15}),"
_KERNEL = re.compile(r"(?<!\S)(\d{1,15}): (?:void )?(?:cutlass::Kernel2?<)?([A-Za-z_]\w{8,})")
_ECHO = re.compile(rb"b: \d{1,15}, m: \d{1,15}, n: \d{1,15}, k: \d")
_STARTS = {marker[:i].decode() for marker in _MARKERS[:2] for i in range(1, len(marker) + 1)}
_SHAPE_START = r"^\d+x[\dx]*,? ?B?$"


@dataclass
class Scan:
    """Positions count bytes, and lines count from 1, both from the start of the stretch."""

    records: Columns
    """`LABEL`, `position`, `line`, `is_time`, `value` (NaN with `is_garbled`), its `decimals`,
    and `may_be_cut` if the value runs into the next record or the end of the file."""
    ops: list[str]
    """The names that `op` numbers."""
    configurations: Columns
    kernels: dict[int, tuple[int, str]]
    broken: list[int]
    first_echo: int | None
    line_count: int


class _Stretch:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.bytes = np.frombuffer(data, np.uint8)
        self.line_ends = np.r_[np.flatnonzero(self.bytes == ord("\n")), len(data)]
        self._counts = np.bincount(self.bytes[:_SAMPLE], minlength=256)

    def find(self, needle: bytes) -> np.ndarray:
        """Every place of the needle, narrowed down from its rarest byte on."""
        rarest, *others = sorted(range(len(needle)), key=lambda i: self._counts[needle[i]])
        room = max(len(self.bytes) - len(needle) + 1, 0) * (needle[rarest] in self.data)
        found = np.flatnonzero(self.bytes[rarest : rarest + room] == needle[rarest])
        for i in others[:2]:
            found = found[self.bytes[i:].take(found) == needle[i]]
        return found[self.holds(needle, found)] if others[2:] and len(found) else found

    def holds(self, needle: bytes, places: np.ndarray) -> np.ndarray:
        """Whether the needle begins at each of these places."""
        room = len(self.data) - len(needle) + 1
        if room <= 0:
            return np.zeros(len(places), bool)
        windows = np.ndarray(room, f"S{len(needle)}", self.data, strides=(1,))
        return (windows[np.minimum(places, room - 1)] == needle) & (places < room)

    def line_of(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.line_ends, positions) + 1

    def start_of(self, lines: np.ndarray) -> np.ndarray:
        return np.r_[0, self.line_ends + 1][lines - 1]

    def texts(self, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
        """The text of spans that lie in order and do not overlap."""
        offsets = np.r_[np.column_stack([starts, ends]).ravel(), len(self.data)].astype(np.int32)
        pieces = pa.StringArray.from_buffers(
            len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(self.data)
        )
        return pieces.take(np.arange(0, len(pieces), 2))

    def lines(self, numbers: np.ndarray) -> dict[int, str]:
        texts = self.texts(self.start_of(numbers), self.line_ends[numbers - 1])
        return dict(zip(numbers.tolist(), texts.to_pylist(), strict=True))

    def kernel_places(self) -> np.ndarray:
        """Where a digit, a colon and a space are followed by a name."""
        places = np.flatnonzero((self.bytes[1:-2] == ord(":")) & (self.bytes[3:] >= ord("A")))
        return places[self.bytes.take(places) - ord("0") < 10]


def scan(data: bytes) -> Scan:
    """`data` holds whole lines; only the file's last may lack its end."""
    text = _Stretch(data)
    begun = text.find(THROUGHPUT[:16])
    is_whole = text.holds(THROUGHPUT, begun)
    places = [begun[is_whole], text.find(ELAPSED), text.find(HEADER)]
    order = np.argsort(position := np.concatenate(places), kind="stable")
    marker = np.repeat(range(len(_MARKERS)), list(map(len, places)))[order]
    position = position[order]
    line = text.line_of(position)
    line_end = text.line_ends[line - 1]
    start = position + np.array(list(map(len, _MARKERS)))[marker]
    end = np.maximum(np.minimum(np.r_[position, len(data)][1:], line_end), start)

    timed, ops = marker != _MARKERS.index(HEADER), dict[str, int]()
    records = _parsed(text.texts(start[timed], end[timed]), ops)
    records["may_be_cut"] &= ((end < line_end) | (line_end == len(data)))[timed]
    is_time = marker == _MARKERS.index(ELAPSED)
    records |= take({"position": position, "line": line, "is_time": is_time}, timed)
    headers = pc.extract_regex(text.texts(start[~timed], end[~timed]), _CONFIGURATION)
    sizes = {name: _floats(pc.struct_field(headers, name)) for name in ("heads", "hidden_size")}

    def unmarked(positions: np.ndarray) -> dict[int, str]:
        return text.lines(
            np.setdiff1d(text.line_of(positions), line) if len(positions) else line[:0]
        )

    profiled, broken = _profiled(unmarked(text.find(b"B=")), text, ops)
    if profiled:
        records = {name: np.r_[column, profiled[name]] for name, column in records.items()}
        records = take(records, np.argsort(records["position"], kind="stable"))
    broken += [*unmarked(begun[~is_whole]), *_cut_by_a_marker(text, position, line)]
    if _begins_a_record(data[data.rfind(b"\n") + 1 :].decode().strip()):
        broken.append(len(text.line_ends))
    named = {
        number: _KERNEL.search(line_text)
        for number, line_text in unmarked(text.kernel_places()).items()
    }
    echo = _ECHO.search(data, 0, _SAMPLE) or (len(text.find(b"b: ")) and _ECHO.search(data))
    return Scan(
        records,
        list(ops),
        take(sizes | {"position": position[~timed]}, np.isfinite(sizes["heads"])),
        {number: (int(found[1]), found[2]) for number, found in named.items() if found},
        broken,
        int(text.line_of(np.array(echo.start()))) if echo else None,
        len(text.line_ends) - 1,
    )


def _parsed(texts: pa.Array, ops: dict[str, int]) -> Columns:
    found = pc.extract_regex(texts, _ORDINARY)
    fields = [pc.struct_field(found, name) for name in ("op", "shape", "fold", "value")]
    is_odd = found.is_null()
    ends_the_text = np.ones(len(texts), bool)
    if odd := [_fields(text) for text in texts.filter(is_odd).to_pylist()]:
        *columns, ends_the_text[is_odd.to_numpy(zero_copy_only=False)] = zip(*odd, strict=True)
        fields = [
            pc.replace_with_mask(field, is_odd, pa.array(column, pa.string()))
            for field, column in zip(fields, columns, strict=True)
        ]
    return _numeric(fields, ops) | {"may_be_cut": ends_the_text}


def _fields(text: str) -> tuple[str, str, str, str | None, bool]:
    if found := _RECORD.search(text):
        shape, fold, value = found.groups("")
        return text[: found.start()], shape, fold, value, found.end() == len(text)
    return text.partition("(")[0], "1x1x1", "", None, False


def _numeric(fields: list[pa.Array], ops: dict[str, int]) -> Columns:
    """`ops` gains the names that it lacks, each with its number."""
    op, shape, fold, value = fields
    encoded, folds = op.dictionary_encode(), fold.dictionary_encode()
    names = (name.rstrip("( ").strip() or "gemm" for name in encoded.dictionary.to_pylist())
    codes = np.array([ops.setdefault(name, len(ops)) for name in names], np.int32)
    # A time and its throughput have the same shape, which is converted once.
    shapes = pc.run_end_encode(shape)
    runs = np.repeat(np.arange(len(shapes.values)), np.diff(shapes.run_ends, prepend=0))
    sizes = pc.split_pattern(shapes.values, "x")
    offsets, flat = sizes.offsets.to_numpy(), _floats(sizes.flatten())
    point = pc.find_substring(value, ".").fill_null(-1).to_numpy()
    decimals = np.where(point < 0, 0, pc.binary_length(value).fill_null(0).to_numpy() - point - 1)
    beyond_digits = pc.binary_length(pc.ascii_ltrim(value, ".0123456789")).fill_null(0)
    for i in np.flatnonzero(beyond_digits.to_numpy()):
        mantissa, _, exponent = value[i].as_py().lower().partition("e")
        decimals[i] = len(mantissa.partition(".")[2]) - int(exponent[:4] or 0)
    return {
        "op": codes[encoded.indices.to_numpy()],
        "batch": np.where(np.diff(offsets) == 4, flat[offsets[:-1]], 1)[runs],
        **{name: flat[offsets[1:] - 3 + i][runs] for i, name in enumerate(LABEL[2:5])},
        "fold": np.array([float(text or 1) for text in folds.dictionary.to_pylist()])[
            folds.indices.to_numpy()
        ],
        "value": _floats(value),
        "decimals": decimals,
        "is_garbled": value.is_null().to_numpy(zero_copy_only=False),
    }


def _floats(texts: pa.Array) -> np.ndarray:
    return texts.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _profiled(
    lines: dict[int, str], text: _Stretch, ops: dict[str, int]
) -> tuple[Columns, list[int]]:
    """Rows such as "4x82432x20608, B=2048: 155.49TF/s", and the lines where one is cut short."""
    rows, broken = [], []
    for number, line in lines.items():
        found = PROFILED.findall(line)
        rows += [("", *fields, number) for fields in found]
        broken += [number] if len(_PROFILED_START.findall(line)) > len(found) else []
    if not rows:
        return {}, broken
    *fields, numbers = zip(*rows, strict=True)
    table = _numeric([pa.array(column, pa.string()) for column in fields], ops)
    table |= {"position": text.start_of(np.array(numbers)), "line": np.array(numbers)}
    return table | dict.fromkeys(["may_be_cut", "is_time"], np.zeros(len(rows), bool)), broken


def _cut_by_a_marker(text: _Stretch, position: np.ndarray, line: np.ndarray) -> list[int]:
    """The lines that begin one record, and go on with another."""
    start = text.start_of(line)
    is_late = (np.diff(line, prepend=0) > 0) & (position > start)
    first = text.bytes[start]
    is_late &= (first == THROUGHPUT[0]) | (first == ELAPSED[0]) | (first - ord("0") < 10)
    if not is_late.any():
        return []
    before = text.texts(start[is_late], position[is_late])
    is_cut = pc.or_(
        pc.is_in(before, pa.array(_STARTS)), pc.match_substring_regex(before, _SHAPE_START)
    )
    return line[is_late][is_cut.to_numpy(zero_copy_only=False)].tolist()


def _begins_a_record(text: str) -> bool:
    return text in _STARTS or bool(re.match(_SHAPE_START, text))
