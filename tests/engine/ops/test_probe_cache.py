"""Probe results on disk. Each OptionalBackend instance stands for a new process, on a simulated GPU."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from snapsplat.ops import probe_cache
from snapsplat.ops.backend import OptionalBackend

GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    source_path = tmp_path / "package/__init__.py"
    source_path.parent.mkdir()
    source_path.write_text("")
    machine = SimpleNamespace(gpu="RTX 3060", driver="580.65", triton="3.9.0", source_path=source_path, sync=Mock())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("torch.cuda.synchronize", machine.sync)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: machine.gpu)
    monkeypatch.setattr("snapsplat.__file__", str(source_path))
    monkeypatch.setattr(probe_cache, "query_nvidia_smi", lambda _: [machine.driver])
    monkeypatch.setattr(probe_cache, "find_version", lambda _: machine.triton)
    monkeypatch.setattr(probe_cache, "describe_environment", probe_cache.describe_environment.__wrapped__)
    return machine


def create_backend(probe):
    return OptionalBackend("Triton", "the CPU runs", probe)


@pytest.mark.parametrize(("error", "expected"), [(None, None), (RuntimeError("wrong"), "RuntimeError: wrong")])
def test_a_probe_result_is_reused_until_it_is_discarded(error, expected):
    probe = Mock(side_effect=error)
    assert [create_backend(probe).get_failure(GPU) for _ in range(2)] == [expected] * 2
    assert probe.call_count == 1
    create_backend(probe).discard_probe_result(GPU)
    create_backend(probe).get_failure(GPU)
    assert probe.call_count == 2


@pytest.mark.parametrize("change", ["gpu", "driver", "triton", "source", "corrupt file"])
def test_a_change_runs_the_probe_again(machine, change, tmp_path):
    probe = Mock(side_effect=[None, RuntimeError("wrong")])
    assert create_backend(probe).is_available(GPU)
    if change == "source":
        machine.source_path.write_text("BLOCK_SIZE = 64")
    elif change == "corrupt file":
        next(tmp_path.rglob("*.json")).write_text("[")
    else:
        setattr(machine, change, "other")
    assert not create_backend(probe).is_available(GPU)


@pytest.mark.parametrize("error", [ImportError("packaging"), OSError(28, "No space left on device")])
def test_a_fault_of_the_environment_is_not_stored(error):
    probe = Mock(side_effect=[error, None])
    assert [create_backend(probe).is_available(GPU) for _ in range(2)] == [False, True]


def test_an_unwritable_cache_directory_does_not_disable_the_backend(tmp_path):
    (tmp_path / "snapsplat").touch()
    assert create_backend(Mock()).is_available(GPU)


def test_a_probe_has_gradients_whatever_its_caller_does():
    with torch.no_grad():
        assert create_backend(lambda _: torch.ones(1, requires_grad=True).sum().backward()).is_available(GPU)


def test_a_kernel_that_breaks_the_context_is_disabled_and_blames_no_other(machine):
    def corrupt_context(_):
        machine.sync.side_effect = RuntimeError("CUDA error: an illegal memory access was encountered")

    other_probe = Mock()
    with pytest.raises(RuntimeError, match=r"Triton crashed .*illegal memory access.* now disabled"):
        create_backend(corrupt_context).is_available(GPU)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        create_backend(other_probe).is_available(GPU)
    machine.sync.side_effect = None
    assert not create_backend(corrupt_context).is_available(GPU)
    assert create_backend(other_probe).is_available(GPU)
