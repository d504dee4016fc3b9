"""From a file's bytes, however it was saved, to clean UTF-8. A clean file is never copied."""

import codecs
import re

SAMPLE = 4096
# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COLOUR_CODE = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f\ufffd]")
_CHUNK = 2**20


def is_text(head: bytes) -> bool:
    sample = _as_utf8(head).decode().strip("\0")
    return len(_NOT_TEXT.findall(sample)) <= 0.05 * len(sample)


def clean(data: bytes) -> bytes:
    """UTF-8 with plain line ends and spaces, and no colour codes."""
    data = _as_utf8(data)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    if b"\r" in data:
        # A lone CR in a file of LFs is a progress bar, and editors count no line for it.
        data = re.sub(rb"(?<!\r)\r++\n", b"\n", data)
        data = data.replace(b"\r", b" " if b"\n" in data else b"\n")
    for odd, plain in (("\xa0", b" "), ("\ufeff", b""), ("\0", b"")):
        if odd.encode()[:1] in data:  # looking for one byte is many times faster
            data = data.replace(odd.encode(), plain)
    return _COLOUR_CODE.sub(b"", data) if b"\x1b" in data else data


def _as_utf8(data: bytes) -> bytes:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace").encode()
    even, odd = data[0:SAMPLE:2], data[1:SAMPLE:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > 0.8 * len(high) and not low.count(0):
            return data.decode(encoding, errors="replace").encode()
    if data.isascii() or _is_utf8(data):
        return data
    # One damaged or cut character does not turn a UTF-8 file into a Windows one.
    text = data.decode("utf-8", errors="replace")
    is_utf8 = not text.replace("\ufffd", "").isascii()
    return (text if is_utf8 else data.decode("cp1252", errors="replace")).encode()


def _is_utf8(data: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for start in range(0, len(data), _CHUNK):
            decoder.decode(data[start : start + _CHUNK], final=start + _CHUNK >= len(data))
    except UnicodeDecodeError:
        return False
    return True
