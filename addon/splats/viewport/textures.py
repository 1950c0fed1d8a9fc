"""Pack splats into textures. A texel holds one splat's value, and a cloud is split into chunks of whole rows."""

import zlib
from dataclasses import dataclass
from typing import Any

import gpu
import numpy as np
from numpy.typing import NDArray

from snapsplat.core.splats import Splats

from ...common.scheduler import Steps, compute_in_thread

TEXTURE_WIDTH = 1024
CHUNK_SPLAT_COUNT = 32 * TEXTURE_WIDTH  # bounds the duration of one upload
MAX_SPLAT_COUNT = 2**24  # per viewport. The `gpu` module uploads only float32, which holds no larger index exactly


@dataclass(frozen=True, eq=False)
class Chunk:
    """Each texture stacks planes of `row_count` rows."""

    geometry: gpu.types.GPUTexture  # three planes: mean and opacity, scale, rotation
    sh: gpu.types.GPUTexture  # one plane per coefficient
    row_count: int


@dataclass(frozen=True, eq=False)
class SplatTextures:
    chunks: list[Chunk]
    means: NDArray[np.float32]  # for sorting
    sh_count: int
    checksum: int


def count_rows(value_count: int) -> int:
    return -(-value_count // TEXTURE_WIDTH)


def pack_planes(planes: Any, channel_count: int = 4) -> NDArray[np.float32]:
    """Stack `planes`, each N x channels, as rows x TEXTURE_WIDTH x `channel_count`. Unused values are 0."""
    texels = np.zeros((len(planes), max(1, count_rows(len(planes[0]))) * TEXTURE_WIDTH, channel_count), np.float32)
    for plane_texels, values in zip(texels, planes, strict=True):
        plane_texels[: len(values), : values.shape[1]] = values
    return texels.reshape(-1, TEXTURE_WIDTH, channel_count)


def create_texture(texels: NDArray[np.float32], texture_format: str) -> gpu.types.GPUTexture:
    data = gpu.types.Buffer("FLOAT", texels.size, texels.ravel())
    return gpu.types.GPUTexture((texels.shape[1], texels.shape[0]), format=texture_format, data=data)


def upload_splats(splats: Splats, previous: SplatTextures | None) -> Steps[SplatTextures]:
    """Upload one chunk per step, or return `previous` if it has the same values."""
    checksum = yield from compute_in_thread(_compute_checksum, splats)
    if previous and previous.checksum == checksum:
        return previous
    chunks = []
    for start in range(0, len(splats), CHUNK_SPLAT_COUNT):
        yield
        part = slice(start, start + CHUNK_SPLAT_COUNT)
        means_and_opacities = np.column_stack([splats.means[part], splats.opacities[part]])
        geometry = pack_planes([means_and_opacities, splats.scales[part], splats.rotations[part]])
        sh = create_texture(pack_planes(splats.sh[:, part]), "RGBA16F")
        chunks.append(Chunk(create_texture(geometry, "RGBA32F"), sh, count_rows(len(means_and_opacities))))
    return SplatTextures(chunks, splats.means, len(splats.sh), checksum)


def _compute_checksum(splats: Splats) -> int:
    checksum = 0
    for values in (splats.means, splats.scales, splats.rotations, splats.opacities, splats.sh):
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    return checksum
