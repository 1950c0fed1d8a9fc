"""Reconstruction settings, their defaults and their limits."""

from dataclasses import dataclass, replace
from pathlib import Path

from snapsplat.core.errors import validate_fields

MAX_VIEWS = 3000
MAX_DRAFT_VIEWS = 64  # views that get a depth map
MIN_DENSE_VIEW_COUNT = 12  # fewer views leave too much undetermined for the dense optimizer
MAX_WORKING_PIXELS = MAX_DRAFT_VIEWS * 512 * 512  # summed over the views that get a depth map
MAX_SPLATS = 16_000_000
MIN_AGREEMENT = 0.3  # the fraction of textured pixels matched in another view, below which the user is warned
MIN_INPUT_PSNR_DB = 15.0  # splats that reproduce their own input images worse than this are a failed reconstruction
NO_WEIGHTS = NO_PRIOR = "none"
PRIOR_MODELS = {"depth-anything-v2": "depth-anything/Depth-Anything-V2-Small-hf"}  # option value -> model id
SUBPIXEL_FACTORS = (1, 2, 4)
DEFAULT_SPARSITY = 0.035
QUALITIES = ("draft", "standard", "high")
FEW_VIEW_STEP_COUNTS = {"draft": 0, "standard": 100, "high": 200}  # by quality; sequences use them too
FEW_VIEW_SH_DEGREE = 1
DEFAULT_FPS = 30.0  # of a video rendered from still images
DEFAULT_PATH_FRAME_COUNT = 90  # frames for one pass of the camera path across a rig
DEVICES = ("auto", "cpu", "cuda")
RASTERIZERS = ("auto", "triton", "gsplat")
RESOLUTIONS = range(64, 2049)  # working pixels on the long side


@dataclass(frozen=True)
class Settings:
    """The command-line options of the same names. An invalid value raises `InputError`."""

    subpixel: int = 2
    sparsity: float = DEFAULT_SPARSITY
    max_splats: int | None = None  # the upper bound of the splat count
    refine: int | None = None  # optimization steps; None follows `quality` and the capture
    resolution: int = 512
    device: str = "auto"
    sh_degree: int | None = None  # None follows the capture
    weights: str | None = None  # a file from `snapsplat train`, or "none"; None selects the shipped weights
    prior: str | None = None  # one of PRIOR_MODELS, or a directory of depth or point maps
    quality: str = "standard"
    holdout: int | None = None  # every Nth view, from the first, is excluded and used to score the result
    background: bool = True  # False removes the background layer from the result
    rasterizer: str = "auto"  # the GPU backend that is tried first, for rendering and few-view refinement

    def __post_init__(self) -> None:
        if isinstance(self.prior, Path):  # an absolute path cannot be mistaken for a model name
            object.__setattr__(self, "prior", str(self.prior.absolute()))
        rules = {
            "subpixel": (_is_integer(self.subpixel) and self.subpixel in SUBPIXEL_FACTORS, "1, 2 or 4"),
            "sparsity": (_is_number(self.sparsity) and 0 <= self.sparsity <= 1, "a number from 0 to 1"),
            "max_splats": (self.max_splats is None or _is_integer(self.max_splats, 1), "an integer above 0"),
            "refine": (self.refine is None or _is_integer(self.refine), "an integer step count, 0 or more"),
            "resolution": (
                _is_integer(self.resolution) and self.resolution in RESOLUTIONS,
                f"an integer from {RESOLUTIONS[0]} to {RESOLUTIONS[-1]}",
            ),
            "rasterizer": (self.rasterizer in RASTERIZERS, "auto, triton or gsplat"),
            "device": (self.device in DEVICES, "auto, cpu or cuda"),
            "weights": (self.weights is None or isinstance(self.weights, str), 'a file name or "none"'),
            "prior": (
                self.prior is None or (isinstance(self.prior, str) and self.prior != ""),
                f"{', '.join(PRIOR_MODELS)}, a directory or {NO_PRIOR}",
            ),
            "sh_degree": (
                self.sh_degree is None or (_is_integer(self.sh_degree) and self.sh_degree <= 3),
                "0, 1, 2 or 3",
            ),
            "quality": (self.quality in QUALITIES, "draft, standard or high"),
            "holdout": (self.holdout is None or _is_integer(self.holdout, 2), "an integer of at least 2"),
            "background": (isinstance(self.background, bool), "true or false"),
        }
        validate_fields(self, rules)

    @property
    def is_draft(self) -> bool:
        """Whether the result is feed-forward. `refine` overrides `quality`."""
        return self.quality == "draft" if self.refine is None else self.refine == 0

    @property
    def few_view_refinement(self) -> tuple[int, int]:
        """The step count and the SH degree that apply where the dense optimizer does not run."""
        step_count = FEW_VIEW_STEP_COUNTS[self.quality] if self.refine is None else self.refine
        return step_count, FEW_VIEW_SH_DEGREE if self.sh_degree is None else self.sh_degree

    def is_dense(self, view_count: int) -> bool:
        """Return whether a static scene with `view_count` training views gets the dense optimizer."""
        return view_count >= MIN_DENSE_VIEW_COUNT and not self.is_draft

    def resolve_few_view_defaults(self) -> "Settings":
        """Return the settings with `refine` and `sh_degree` set to `few_view_refinement`."""
        step_count, sh_degree = self.few_view_refinement
        return replace(self, refine=step_count, sh_degree=sh_degree)


def describe_failure(input_psnr: float | None) -> str | None:
    """Return the message for a reconstruction whose `input_psnr` is below MIN_INPUT_PSNR_DB, or else None."""
    if input_psnr is None or input_psnr >= MIN_INPUT_PSNR_DB:
        return None
    return (
        f"the reconstruction failed: it matches its input images at {input_psnr:.1f} dB PSNR, below the minimum of "
        f"{MIN_INPUT_PSNR_DB:.0f} dB; check the cameras, and whether the scene or its lighting changed between images"
    )


def get_prior_directory(prior: str | None) -> Path | None:
    """Return `prior` as a path, or None if it names a model or no prior."""
    return None if prior is None or prior == NO_PRIOR or prior in PRIOR_MODELS else Path(prior)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_integer(value: object, minimum: int = 0) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= minimum
