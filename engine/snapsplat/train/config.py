"""The options of a training run."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from snapsplat.core.errors import validate_fields
from snapsplat.core.settings import DEVICES

PARTS = ("splats", "points", "plane")
PERCEPTUAL_LOSSES = ("ssim", "lpips")
# The ablation variants of the splats network, and their constructor arguments.
VARIANTS: dict[str, dict[str, bool]] = {
    "full": {},
    "no-heads": {"heads": False},
    "no-attention": {"attention": False},
    "opacity-sum": {"conserve_coverage": False},
}
DEFAULT_SPLATS_VARIANT = "no-attention"  # that of the shipped weights: attention costs time and gains nothing


@dataclass(frozen=True)
class TrainConfig:
    """The options of `snapsplat train`, under the same names."""

    part: str = PARTS[0]
    steps: int = 10_000
    minutes: float | None = None  # time limit; the schedule is compressed to finish within it
    seed: int = 0
    resolution: int = 160  # working pixels on the long side; target images are twice as large
    perceptual: str = PERCEPTUAL_LOSSES[0]
    variant: str | None = None  # None follows the checkpoint, or else `start`
    start: str | None = None  # weights to fine-tune: a file path, or "shipped"
    device: str = DEVICES[0]

    def __post_init__(self) -> None:
        constraints = {
            "part": (self.part in PARTS, " or ".join(PARTS)),
            "steps": (self.steps > 0, "above 0"),
            "minutes": (self.minutes is None or self.minutes > 0, "above 0"),
            "seed": (0 <= self.seed < 1 << 30, "from 0 to 2^30"),
            "resolution": (64 <= self.resolution <= 512, "from 64 to 512"),
            "perceptual": (self.perceptual in PERCEPTUAL_LOSSES, " or ".join(PERCEPTUAL_LOSSES)),
            "variant": (
                self.variant is None or self.variant in (VARIANTS if self.part == "splats" else ["full"]),
                f"{', '.join(VARIANTS)} (splats only)",
            ),
        }
        validate_fields(self, constraints)

    @property
    def default_variant(self) -> str:
        """The variant of a new run without `variant` and `start`."""
        return DEFAULT_SPLATS_VARIANT if self.part == "splats" else "full"

    @property
    def network_options(self) -> dict[str, bool]:
        """The network's constructor arguments for `variant`."""
        return VARIANTS[self.variant or self.default_variant]

    def format_command(self, capture_paths: Sequence[Path]) -> str:
        """Return the command that reproduces this run. It is stored in the weights, so paths are reduced to names."""
        arguments = ["snapsplat", "train", *(path.name for path in capture_paths)]
        for name in (field.name for field in fields(self) if field.name != "device"):
            if (value := getattr(self, name)) is not None:
                arguments += [f"--{name}", Path(value).name if name == "start" else str(value)]
        return shlex.join(arguments)
