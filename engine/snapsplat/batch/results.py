"""The result of a task. A batch keeps one per task in memory, so preview images stay in the cache records."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from snapsplat.core.settings import MIN_AGREEMENT, describe_failure


@dataclass(frozen=True)
class TaskStats:
    """Statistics of a task's outputs, from this run or from its cache record."""

    splat_count: int
    output_sizes: list[int]  # in bytes
    seconds: float
    view_count: int
    agreement: float
    left_out: dict[str, str]  # view name -> why the view was excluded
    notes: list[str]
    device: str
    host: str
    input_psnr: float | None = None  # in dB; absent from the records of version 0.1.0
    holdout_psnr: float | None = None  # in dB; set if the shot has `holdout`
    holdout_ssim: float | None = None
    device_name: str | None = None  # "CPU", or the GPU's model; absent from the records of version 0.1.0
    backends: dict[str, str] | None = None  # stage -> the implementation of its kernels
    backups: dict[str, str] = field(default_factory=dict)  # output -> its backup; of this run only, and not stored

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.agreement < MIN_AGREEMENT:
            warnings.append(
                f"the views agree poorly ({self.agreement:.0%}); check the cameras, and whether anything moved"
            )
        for output, backup in self.backups.items():
            warnings.append(f"{output} was edited, or not written by this shot; that file is now at {backup}")
        return warnings + [f"{name} was left out: {reason}" for name, reason in self.left_out.items()]

    def to_json(self) -> dict[str, Any]:
        """Return the stats under the keys of cache records and reports. Renaming a key requires a format version."""
        return {
            "splats": self.splat_count,
            "sizes": self.output_sizes,
            "seconds": self.seconds,
            "views": self.view_count,
            "agreement": self.agreement,
            "left_out": self.left_out,
            "notes": self.notes,
            "device": self.device,
            "host": self.host,
            "input_psnr": self.input_psnr,
            "holdout_psnr": self.holdout_psnr,
            "holdout_ssim": self.holdout_ssim,
            "device_name": self.device_name,
            "backends": self.backends,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(
            splat_count=document["splats"],
            output_sizes=document["sizes"],
            seconds=document["seconds"],
            view_count=document["views"],
            agreement=document["agreement"],
            left_out=document["left_out"],
            notes=document["notes"],
            device=document["device"],
            host=document["host"],
            input_psnr=document.get("input_psnr"),
            holdout_psnr=document.get("holdout_psnr"),
            holdout_ssim=document.get("holdout_ssim"),
            device_name=document.get("device_name"),
            backends=document.get("backends"),
        )


@dataclass(frozen=True)
class TaskResult:
    status: Literal["done", "skipped", "failed", "stopped"]
    stats: TaskStats | None = None
    error: str | None = None
    is_invalid_input: bool = False  # a retry would fail in the same way

    @classmethod
    def from_stats(cls, status: Literal["done", "skipped"], stats: TaskStats) -> Self:
        """Return a result with `status`, or a failure if the outputs that were written have too low an input PSNR."""
        error = describe_failure(stats.input_psnr)
        return cls("failed" if error else status, stats, error)

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        return cls("failed", error=f"{type(error).__name__}: {error}")

    @classmethod
    def from_worker_exit(cls, detail: str) -> Self:
        return cls("failed", error=f"its worker died ({detail}), possibly because it ran out of memory")
