import weakref
from unittest.mock import Mock

import pytest
import torch

from progress_recorder import ProgressRecorder
from snapsplat.ops.backend import CPU_FALLBACK_WARNING, OptionalBackend, run_with_cpu_fallback
from snapsplat.ops.devices import CPU

CUDA = torch.device("cuda")  # only an identifier here, so these tests need no GPU


def create_backend(probe):
    return OptionalBackend("gsplat", "rasterization runs on the CPU", probe)


def test_a_failure_is_probed_once_and_reported_once_per_job_with_its_cause():
    probe = Mock(side_effect=ImportError("No module named 'gsplat'\nsecond line"))
    backend, jobs = create_backend(probe), [ProgressRecorder(), ProgressRecorder()]
    assert not backend.is_available(CUDA)
    for progress in jobs * 2:
        backend.report_fallback(CUDA, progress)
    expected = "gsplat is unavailable (ImportError: No module named 'gsplat'), so rasterization runs on the CPU\n"
    assert [progress.text for progress in jobs] == [expected, expected]
    probe.assert_called_once_with(CUDA)


@pytest.mark.parametrize(("device", "is_available"), [(CUDA, True), (CPU, False)])
def test_a_working_backend_is_used_only_on_a_gpu_and_never_reported(device, is_available):
    probe, progress = Mock(), ProgressRecorder()
    backend = create_backend(probe)
    backend.report_fallback(device, progress)
    assert backend.is_available(device) == probe.called == is_available
    assert progress.text == ""


def test_an_out_of_memory_error_in_the_probe_does_not_disable_the_backend():
    backend = create_backend(Mock(side_effect=[torch.OutOfMemoryError, None]))
    with pytest.raises(torch.OutOfMemoryError):
        backend.is_available(CUDA)
    assert backend.is_available(CUDA)


def test_the_cpu_fallback_warns_and_runs_after_the_failed_tensors_are_freed():
    references, progress = [], ProgressRecorder()

    def run_on_device():
        tensor = torch.zeros(1)
        references.append(weakref.ref(tensor))
        raise torch.OutOfMemoryError

    assert run_with_cpu_fallback(run_on_device, lambda: references[0]() is None, progress) is True
    assert progress.text.splitlines() == [CPU_FALLBACK_WARNING]


def test_other_errors_do_not_select_the_cpu():
    with pytest.raises(ValueError, match="unrelated"):
        run_with_cpu_fallback(Mock(side_effect=ValueError("unrelated")), Mock(), ProgressRecorder())
