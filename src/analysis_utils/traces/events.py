"""The few fields of a Chrome trace that matter. msgspec skips the rest without building it."""

import re

import msgspec

from analysis_utils.files.sources import Source

_AN_EVENT = re.compile(r'"traceEvents"|"ph"\s*:\s*"[XM]"|"deviceProperties"')
_BYTE = re.compile(r"\(byte (\d+)\)")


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


class Launch(msgspec.Struct):
    """The `args` of a launch or of its kernel."""

    correlation: int | None = None
    device: int | None = None
    grid: list[int] = []
    block: list[int] = []


class Inputs(msgspec.Struct):
    """The `args` of a matmul."""

    dims: list[list[int]] = msgspec.field(default=[], name="Input Dims")
    early_dims: list[list[int]] = msgspec.field(default=[], name="Input dims")
    strides: list[list[int]] = msgspec.field(default=[], name="Input Strides")
    types: list[str] = msgspec.field(default=[], name="Input type")


class Device(msgspec.Struct, rename="camel"):
    id: int = 0
    name: str = ""
    num_sms: int = 0


class Process(msgspec.Struct):
    rank: int | None = None


class Trace(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    device_properties: list[Device] = []
    distributed_info: Process | None = None


def is_trace(source: Source) -> bool:
    return source.top.lstrip()[:1] in ("{", "[") and bool(_AN_EVENT.search(source.top))


def decode(source: Source) -> Trace:
    try:
        found = msgspec.json.decode(source.utf8, type=Trace | list[Event], strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise source.error(f"is not a trace as PyTorch writes them ({error}).") from None
    except msgspec.DecodeError as error:
        if byte := _BYTE.search(str(error)):
            line = source.utf8.count(b"\n", 0, int(byte[1])) + 1
            raise source.error(f"is a damaged trace ({error}).", line) from None
        raise source.error(
            "the trace is cut off here, and its kernels come last. The job may have ended while "
            "writing it, or the copy is incomplete. Record or copy it again.",
            source.utf8.rstrip().count(b"\n") + 1,
        ) from None
    return found if isinstance(found, Trace) else Trace(found)


def launch_of(event: Event) -> Launch:
    return msgspec.json.decode(event.args, type=Launch, strict=False)


def inputs_of(event: Event) -> Inputs:
    return msgspec.json.decode(event.args, type=Inputs, strict=False)
