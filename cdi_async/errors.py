"""The root of every error that is meant for a person to read."""


class UserError(Exception):
    """A failure whose message names its cause and its remedy. It is shown as one line, without a traceback."""


def printable(text: str) -> str:
    """Control characters as escapes: what users and servers wrote must not move the cursor or forge a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def leaves(error: BaseException) -> list[BaseException]:
    """The errors inside nested exception groups, in order."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]
