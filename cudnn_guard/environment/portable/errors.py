"""Errors as text, which holds no frames and so no tensors."""

import contextlib
from collections.abc import Iterator


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()


@contextlib.contextmanager
def noting(unreadable: "list[str]", subject: str) -> "Iterator[None]":
    """Turn an error in the block into a line of `unreadable`."""
    try:
        yield
    except Exception as error:
        unreadable.append(f"{subject}: {error_text(error).splitlines()[0]}")
