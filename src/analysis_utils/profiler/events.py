"""The few fields of a Chrome trace that matter. msgspec skips the rest without building it."""

import json
import re
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from analysis_utils.files.sources import Source
from analysis_utils.wording import count

_AN_EVENT = re.compile(r'"traceEvents"|"ph"\s*:\s*"[XM]"|"deviceProperties"')
_BYTE = re.compile(r"\(byte (\d+)\)")
# PyTorch writes these names as they are, with any quote or backslash in them.
_RAW_NAME = re.compile(
    rb'("cat":\s*"(?:python_function|user_annotation|gpu_user_annotation|cpu_op)",\s*"name":\s*")'
    rb'(.{0,4000}?)(?=",\s*"pid")|("traceName":\s*")(.{0,4000}?)(?="\s*[,}])'
)


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    """In microseconds, as `ts` is."""
    args: msgspec.Raw = msgspec.Raw(b"{}")
    """Left as text, since most events' are never needed."""
    number: int = msgspec.field(default=0, name="analysis_utils.number")
    """Its place among the file's events, from 1. `Timeline` fills this in."""

    @property
    def end(self) -> float:
        return self.ts + self.dur


class Launch(msgspec.Struct):
    """The `args` of a launch or of its kernel."""

    correlation: int | None = None
    device: int | None = None
    grid: list[int] = []
    block: list[int] = []


class Inputs(msgspec.Struct):
    """The `args` of an operation. A list of tensors has a list of sizes for each."""

    dims: list[Any] = msgspec.field(default=[], name="Input Dims")
    early_dims: list[Any] = msgspec.field(default=[], name="Input dims")
    strides: list[Any] = msgspec.field(default=[], name="Input Strides")
    types: list[str] = msgspec.field(default=[], name="Input type")
    values: list[Any] = msgspec.field(default=[], name="Concrete Inputs")

    def sizes(self, place: int) -> list[int]:
        """Those of one input; none unless it is a tensor."""
        return _whole_numbers(self.dims or self.early_dims, place)

    def strides_of(self, place: int) -> list[int]:
        return _whole_numbers(self.strides, place)


def _whole_numbers(lists: list[Any], place: int) -> list[int]:
    found = lists[place] if place < len(lists) else None
    return found if isinstance(found, list) and all(type(n) is int for n in found) else []


class Autograd(msgspec.Struct):
    """The `args` that tie an operation to its backward pass."""

    sequence: int | None = msgspec.field(default=None, name="Sequence number")


class Device(msgspec.Struct, rename="camel"):
    id: int = 0
    name: str = ""
    num_sms: int = 0


class Process(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: Any = None
    """A list of the process groups. PyTorch and Kineto write their `ranks` differently."""


class Trace(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    device_properties: list[Device] = []
    distributed_info: Process | None = None


def is_trace(source: Source) -> bool:
    return source.top.lstrip()[:1] in ("{", "[") and bool(_AN_EVENT.search(source.top))


def decode(source: Source) -> tuple[Trace, list[str]]:
    """The trace, and a note if it had to be repaired."""
    with suppress(msgspec.DecodeError, RecursionError):
        return _decoded(source.utf8), []
    text, mended = _escaped(source.utf8)
    try:
        note = f"Escaped {count(mended, 'name')} with a quote or a backslash, as PyTorch does not."
        return _decoded(text), [note]
    except (msgspec.ValidationError, RecursionError) as error:
        raise source.error(f"is not a trace as PyTorch writes them ({error}).") from None
    except msgspec.DecodeError as error:
        if byte := _BYTE.search(str(error)):
            line = text.count(b"\n", 0, int(byte[1])) + 1
            raise source.error(f"is a damaged trace ({error}).", line) from None
        raise source.error(
            "the trace is cut off here, and its kernels come last. The job may have ended while "
            "writing it, or the copy is incomplete. Record or copy it again.",
            text.rstrip().count(b"\n") + 1,
        ) from None


def _decoded(text: bytes) -> Trace:
    found = msgspec.json.decode(text, type=Trace | list[Event], strict=False)
    return found if isinstance(found, Trace) else Trace(found)


def _escaped(text: bytes) -> tuple[bytes, int]:
    """With every name that is no valid JSON escaped, and the number of those."""
    mended = 0

    def escape(found: re.Match[bytes]) -> bytes:
        nonlocal mended
        start, name = found.group(1, 2) if found[1] else found.group(3, 4)
        with suppress(ValueError):
            json.loads(b'"' + name + b'"')
            return found[0]
        mended += 1
        return start + json.dumps(name.decode())[1:-1].encode()

    return _RAW_NAME.sub(escape, text), mended


Args = TypeVar("Args", bound=msgspec.Struct)


def args_of(event: Event, kind: type[Args]) -> Args:
    """Empty for an odd event, which must not make the whole trace unreadable."""
    try:
        return msgspec.json.decode(event.args, type=kind, strict=False)
    except (msgspec.ValidationError, RecursionError):
        return kind()
