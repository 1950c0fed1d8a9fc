"""The Gaussians of a dense optimization with their optimizer state, in one tensor.

The table is batches x FIELD_COUNT x 16 lanes, so that a kernel reads one field of 16 Gaussians as one vector. The
Gaussians are in Morton order, so that those of a batch are mostly visible together and other batches are skipped.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize, pad

from snapsplat.core.splats import SH_DC
from snapsplat.ops.cpu.simd import LANE_COUNT
from snapsplat.ops.gaussians import Gaussians

# The first field of each attribute. COLOR is the view-independent sRGB color, and SH_REST is 15 coefficients x RGB.
MEAN, LOG_SCALE, QUAT, OPACITY_LOGIT, COLOR, SH_REST = 0, 3, 6, 10, 11, 14
ADAM_FIELD_COUNT, SH_REST_COUNT = 14, 15
# Adam's moments of the first ADAM_FIELD_COUNT fields, and the number of steps that saw the Gaussian.
EXP_AVG, EXP_AVG_SQ, UPDATE_COUNT = 59, 73, 87
# Sums since the last densification: the benefit of splitting, and the fraction of an image that the Gaussian colors.
SPLIT_SCORE, CONTRIBUTION = 88, 89
FIELD_COUNT = 90
BATCH_STRIDE = FIELD_COUNT * LANE_COUNT
COUNT_MULTIPLE = 128  # the table is padded to it with invisible Gaussians, so that kernels need no bounds checks
PADDING_LOGIT = -20.0
MORTON_BITS = 10  # per axis

type Table = Float[Tensor, "batch field lane"]


def create_table(gaussians: Gaussians) -> Table:
    sh_rest = pad(gaussians.sh[1:].transpose(0, 1).flatten(1), (0, FIELD_COUNT - SH_REST - 3 * (len(gaussians.sh) - 1)))
    log_scales, logits = gaussians.scales.clamp(min=1e-9).log(), gaussians.opacities.logit(1e-4)[:, None]
    rows = torch.cat(
        [gaussians.means, log_scales, gaussians.rotations, logits, gaussians.sh[0] * SH_DC + 0.5, sh_rest], 1
    )
    table = pad(rows, (0, 0, 0, -len(rows) % LANE_COUNT)).view(-1, LANE_COUNT, FIELD_COUNT).transpose(1, 2)
    return select_gaussians(table, compute_morton_order(gaussians.means))


def read_fields(table: Table, first_field: int, field_count: int = 1) -> Float[Tensor, "n k"]:
    """Return a copy of `field_count` fields, with one row per Gaussian."""
    return table[:, first_field : first_field + field_count].transpose(1, 2).reshape(-1, field_count)


def write_fields(table: Table, first_field: int, rows: Float[Tensor, "n k"]) -> None:
    table[:, first_field : first_field + rows.shape[1]] = rows.view(len(table), LANE_COUNT, -1).transpose(1, 2)


def select_gaussians(table: Table, indices: Int[Tensor, " n"]) -> Table:
    """Return a new table of the Gaussians at `indices`, padded to COUNT_MULTIPLE."""
    padding = -len(indices) % COUNT_MULTIPLE if len(indices) else COUNT_MULTIPLE
    source = pad(indices, (0, padding)).view(-1, 1, LANE_COUNT)
    fields = torch.arange(FIELD_COUNT, device=table.device)[:, None]
    selected = table[source // LANE_COUNT, fields, source % LANE_COUNT].contiguous()
    is_padding = torch.arange(source.numel(), device=table.device).view(-1, LANE_COUNT) >= len(indices)
    selected[:, OPACITY_LOGIT].masked_fill_(is_padding, PADDING_LOGIT)
    return selected


def export_gaussians(table: Table, sh_degree: int) -> Gaussians:
    """Return all Gaussians of `table`, including the invisible padding."""
    sh = read_fields(table, COLOR, 3 * (sh_degree + 1) ** 2).unflatten(1, (-1, 3)).transpose(0, 1).contiguous()
    sh[0].sub_(0.5).div_(SH_DC)
    scales, quats = read_fields(table, LOG_SCALE, 3).exp(), normalize(read_fields(table, QUAT, 4), dim=1)
    return Gaussians(read_fields(table, MEAN, 3), scales, quats, read_fields(table, OPACITY_LOGIT)[:, 0].sigmoid(), sh)


def compute_morton_order(means: Float[Tensor, "n 3"]) -> Int[Tensor, " n"]:
    """Return the indices that sort `means` along a Z-order curve. Space beyond the unit sphere is contracted."""
    contracted = means / (1 + means.norm(dim=1, keepdim=True))
    cells = ((contracted + 1) * 2 ** (MORTON_BITS - 1)).int().clamp_(0, 2**MORTON_BITS - 1)
    for shift, mask in (16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249):
        cells = (cells | cells << shift) & mask
    return (cells[:, 0] | cells[:, 1] << 1 | cells[:, 2] << 2).argsort(stable=True)
