"""All kernels of the stereo stage."""

from snapsplat.ops.elementwise.dispatch import ELEMENTWISE_FUSION
from snapsplat.ops.planes import MEDIAN_FILTER, PLANE_SMOOTHING
from snapsplat.stereo.kernels.depth_agreement.dispatch import DEPTH_AGREEMENT
from snapsplat.stereo.kernels.dominant_planes.dispatch import DOMINANT_PLANES
from snapsplat.stereo.kernels.hypotheses.dispatch import HYPOTHESES
from snapsplat.stereo.kernels.matching_cost.dispatch import MATCHING_COST
from snapsplat.stereo.kernels.sgm.dispatch import SGM
from snapsplat.stereo.kernels.weighted_quantile.dispatch import WEIGHTED_QUANTILE

STEREO_KERNELS = (
    SGM,
    MATCHING_COST,
    HYPOTHESES,
    WEIGHTED_QUANTILE,
    DOMINANT_PLANES,
    DEPTH_AGREEMENT,
    PLANE_SMOOTHING,
    MEDIAN_FILTER,
    ELEMENTWISE_FUSION,
)
