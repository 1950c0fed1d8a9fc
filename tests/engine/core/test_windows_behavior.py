"""Errors that only Windows raises, simulated."""

import errno
import io
import os
from unittest.mock import Mock

import pytest

from snapsplat import InputError
from snapsplat.core.system.output_validation import check_writable
from snapsplat.interface.console import print_message


@pytest.mark.parametrize("error_number", [errno.EPIPE, errno.EINVAL])
def test_a_closed_pipe_does_not_abort_a_job(error_number):
    stream = Mock(io.StringIO, write=Mock(side_effect=OSError(error_number, os.strerror(error_number))))
    print_message("done", stream)
    stream.write.assert_called_once_with("done")


def test_other_write_errors_are_raised():
    with pytest.raises(OSError, match="No space"):
        print_message("done", Mock(io.StringIO, write=Mock(side_effect=OSError(errno.ENOSPC, "No space"))))


def test_an_unwritable_directory_is_refused_after_one_attempt(tmp_path, monkeypatch):
    """Windows denies the write although `os.access` allows it, and `tempfile` then retries with other names."""
    open_file = Mock(side_effect=PermissionError(errno.EACCES, "Permission denied"))
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"cannot be written \(Permission denied\)"):
        patch.setattr("tempfile._os", Mock(wraps=os, open=open_file, path=os.path))
        patch.setattr("tempfile._os.name", "nt")
        patch.setattr(os, "open", open_file)
        check_writable(tmp_path / "out.ply")
    assert open_file.call_count == 1
