"""The base class of errors that are shown to users, and helpers for showing them."""


class UserError(Exception):
    """A failure whose message names its cause and its remedy. It is shown as one line, without a traceback."""


def printable(text: str) -> str:
    """Escape control characters, so that untrusted text cannot move the cursor or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def leaves(error: BaseException) -> list[BaseException]:
    """The errors inside nested exception groups, in order."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]
