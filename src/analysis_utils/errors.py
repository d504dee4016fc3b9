"""The one exception that users are meant to see."""


class InputError(ValueError):
    """Bad input. The message names the file, the line where there is one, and the cause."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this instead of a stack, which would only bury the message.
        return [f"InputError: {self}"]
