"""Ignore writes to a pipe whose reader has exited."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_closed_pipe() -> Iterator[None]:
    """Suppress the error of a write to a closed pipe: EPIPE, or on Windows also EINVAL, as `subprocess` does."""
    try:
        yield
    except OSError as error:
        # An EINVAL with a file name comes from opening an invalid path, not from a pipe.
        if not (isinstance(error, BrokenPipeError) or (error.errno == errno.EINVAL and error.filename is None)):
            raise
