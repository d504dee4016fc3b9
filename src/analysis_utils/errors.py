"""The one exception that users are meant to see, and the hints that it may carry."""

from collections.abc import Iterable
from typing import NamedTuple

from analysis_utils.privacy import redact


class Hint(NamedTuple):
    """A sentence around some options of `load`. It is printed only if they turn out to help."""

    before: str
    options: dict[str, str]
    after: str = "."


class InputError(ValueError):
    """Bad input. The message names the file, the line where there is one, and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))  # a batch's index and a notebook's output quote it

    def _render_traceback_(self) -> list[str]:
        # IPython shows this instead of a stack, which would only bury the message.
        return [f"InputError: {self}"]


class QuestionError(InputError):
    """A reader's refusal that an option may settle. `load` tries the hints, and words the error."""

    def __init__(self, message: str, hints: Iterable[Hint] = ()) -> None:
        super().__init__(message)
        self.hints = list(hints)
