"""From a file's bytes, however it was saved, to clean UTF-8."""

import re

from charset_normalizer import from_bytes

# Latin-1 also takes the five bytes that Windows-1252 leaves out.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_WITHOUT_A_MARK = ["utf_16_le", "utf_16_be"]  # with no NUL, a short table would pass for Chinese
_MOST_MESS = 1.0  # logs are far less like prose than the library's default allows
_CUT_CHARACTER = bytes(range(128, 256))  # a killed job's log may stop inside one
_COLOUR_CODE = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")


def as_utf8(data: bytes) -> bytes:
    """With plain line ends and spaces, and no colour codes. Empty if the file is no text."""
    is_wide = b"\0" in data
    if is_wide or not _is_utf8(data):
        found = from_bytes(
            data.rstrip(_CUT_CHARACTER),
            cp_isolation=_ENCODINGS + _WITHOUT_A_MARK if is_wide else _ENCODINGS,
            threshold=_MOST_MESS,
            preemptive_behaviour=False,
        ).best()
        data = data.decode(found.encoding, errors="replace").encode() if found else b""
    return _tidied(data)


def _is_utf8(data: bytes) -> bool:
    """Few other texts are valid UTF-8, but a guess may take one with × and → for Windows-1252."""
    if data.isascii():  # a long log is ASCII as a rule, and is then never copied
        return True
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _tidied(data: bytes) -> bytes:
    for odd, plain in (("\xa0", b" "), ("\ufeff", b""), ("\0", b"")):
        if odd.encode()[:1] in data:  # looking for one byte is many times faster
            data = data.replace(odd.encode(), plain)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    if b"\r" in data:
        # A lone CR in a file of LFs is a progress bar, and editors count no line for it.
        data = re.sub(rb"(?<!\r)\r++\n", b"\n", data)
        data = data.replace(b"\r", b" " if b"\n" in data else b"\n")
    return _COLOUR_CODE.sub(b"", data) if b"\x1b" in data else data
