"""Exceptions whose messages are written for the user and are safe to display."""


class TreeshotError(Exception):
    """An error that the user can correct. Commands print the message without a traceback."""

    def __init__(self, message: str, *, public: str | None = None) -> None:
        super().__init__(message)
        self.public = public or message
        """The message for proxy clients. Set it when `message` contains internal host or user names."""


class BadInput(TreeshotError):
    """An invalid request, row, image or setting."""
