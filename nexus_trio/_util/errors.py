"""The base errors, and how any error is put into words."""

import traceback


class NexusError(Exception):
    """An error whose message says all there is to say, so it is shown without a traceback."""


class ConfigurationError(NexusError, ValueError):
    """A setting, DSN or handler is wrong. Trying again will not help."""


def bare(error: BaseException) -> BaseException:
    """Peel off the groups that nurseries wrap around a lone exception."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def printable(text: str) -> str:
    """Escape whatever could forge a log line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe(error: BaseException, limit: int = 1000) -> str:
    """One printable line of at most `limit` characters, such as ``KeyError: 'sku'``."""
    try:
        detail = str(error)
    except BaseException:  # a broken __str__ must not hide the failure that it belongs to
        detail = "<str() failed>"
    text = printable(f"{type(error).__name__}: {detail[:limit]}".removesuffix(": "))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def presentable(error: BaseException) -> BaseException:
    """`error`; or if Python fails to print it, a stand-in with its words and its traceback."""
    try:
        traceback.format_exception(error, limit=0)
    except BaseException:
        return Exception(describe(error)).with_traceback(error.__traceback__)
    return error
