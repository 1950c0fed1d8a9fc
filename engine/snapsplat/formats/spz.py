"""Niantic's SPZ: one quantized section per attribute, in one gzip stream up to version 3 and zstd streams in 4."""

import gzip
import io
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.splats import Splats
from snapsplat.core.transform import compute_sh_transform, transform_splats
from snapsplat.formats import quantization
from snapsplat.formats.chunking import process_in_chunks
from snapsplat.formats.conventions import SH_DEGREE_4_WARNING
from snapsplat.formats.metadata import apply_comments, encode_comments
from snapsplat.formats.spz_extensions import encode_extensions, parse_extensions

MAGIC = b"NGSP"
HEADER = struct.Struct("<4sIIBBBB")  # magic, version, splat count, SH degree, fractional bits, flags, stream count
VERSION_4_HEADER_BYTES = 32
WRITTEN_VERSION = 3  # many viewers cannot read version 4
ANTIALIASED_FLAG, HAS_EXTENSIONS_FLAG = 0x1, 0x2
PLY_DIRECTIONS = {"R": (1, 0, 0), "L": (-1, 0, 0), "D": (0, 1, 0), "U": (0, -1, 0), "F": (0, 0, 1), "B": (0, 0, -1)}
SH0_STEPS_PER_UNIT = 0.15 * 255
SHN_STEPS_PER_UNIT = 128
SHN_BUCKET_SIZES = np.array([4] * 3 + [8] * 12, np.float32)  # steps merged per coefficient, for better compression
LOG_SCALE_STEPS_PER_UNIT, MIN_LOG_SCALE = 16, -10
MAX_OUT_OF_RANGE_FRACTION = 0.01  # of the splats, whose largest scale may be outside the format's range
# A gzip header with the FCOMMENT flag. SnapSplat's metadata follows it, where every gzip decoder skips it.
GZIP_HEADER_WITH_COMMENT = b"\x1f\x8b\x08\x10\0\0\0\0\0\xff"
IO_CHUNK_BYTES = 1 << 20  # reading in chunks bounds memory by the file's contents rather than by its declared size
TRUNCATED_MESSAGE = "the file is truncated or corrupt; copy or export it again"


def read_spz(path: Path, warn: Callable[[str], None]) -> Splats:
    """Read versions 1 to 4 and convert to PLY axes (y down), as Niantic's converter does."""
    data = path.read_bytes()
    if not data.startswith((MAGIC, b"\x1f\x8b")):
        raise InputError("not an SPZ file: it begins with neither gzip's magic number nor 'NGSP'")
    stream = io.BytesIO(data) if data.startswith(MAGIC) else gzip.open(io.BytesIO(data))  # noqa: SIM115
    try:
        header = HEADER.unpack(_read_exactly(stream, HEADER.size))
        magic, version, count, degree, fractional_bits, flags, stream_count = header
        if magic != MAGIC:
            raise InputError("a gzip file, but not SPZ")
        if not 1 <= version <= 4 or degree > 4:
            raise InputError(f"SPZ version {version} with SH degree {degree}; versions 1 to 4, degrees 0 to 4 are read")
        widths = _get_section_widths(version, degree)
        if version < 4:
            sections = [_read_exactly(stream, count * width) for width in widths]
            extensions = stream.read(IO_CHUNK_BYTES)  # reading to the end also verifies gzip's checksum
        else:
            (toc_offset,) = struct.unpack_from("<I", data, HEADER.size)
            sections = list(_read_zstd_sections(data, toc_offset, stream_count, [count * width for width in widths]))
            extensions = data[VERSION_4_HEADER_BYTES:toc_offset]
        coordinate_system, comments = parse_extensions(extensions if flags & HAS_EXTENSIONS_FLAG else b"", warn)
    except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise InputError(TRUNCATED_MESSAGE) from error
    arrays = [
        np.frombuffer(section, np.uint8).reshape(count, width) for section, width in zip(sections, widths, strict=True)
    ]
    to_ply_axes = np.array([PLY_DIRECTIONS[letter] for letter in coordinate_system], np.float64).T
    if degree > 3:
        warn(SH_DEGREE_4_WARNING)
        arrays[-1] = arrays[-1][:, : _get_section_widths(version, 3)[-1]]
    if unknown_flags := flags & ~(ANTIALIASED_FLAG | HAS_EXTENSIONS_FLAG):
        warn(f"its flags 0x{unknown_flags:02X} are unknown and ignored")
    if data.startswith(GZIP_HEADER_WITH_COMMENT):
        start = len(GZIP_HEADER_WITH_COMMENT)
        comments += data[start : data.index(0, start)].decode("latin-1").splitlines()
    splats = _decode_sections(arrays, version, fractional_bits, to_ply_axes)
    splats = apply_comments(replace(splats, antialiased=bool(flags & ANTIALIASED_FLAG)), comments, warn)
    return replace(transform_splats(replace(splats, sh=splats.sh[:1]), to_ply_axes), sh=splats.sh)


def write_spz(splats: Splats, path: Path, warn: Callable[[str], None]) -> None:
    fractional_bits = _choose_fractional_bits(splats)
    bucket_sizes = SHN_BUCKET_SIZES[: len(splats.sh) - 1, None, None]
    widths = _get_section_widths(WRITTEN_VERSION, splats.sh_degree)
    sections = [np.empty((len(splats), width), np.uint8) for width in widths]

    def encode_chunk(chunk: slice) -> None:
        positions, opacities, sh0, scales, rotations, shN = (section[chunk] for section in sections)
        fixed_point = (splats.means[chunk] * np.float32(2**fractional_bits)).round().astype("<i4")
        position_bytes = fixed_point.reshape(-1, 1).view(np.uint8)
        for byte_index in range(3):
            positions.reshape(-1, 3)[:, byte_index] = position_bytes[:, byte_index]
        opacities[:, 0] = quantization.round_to_uint8(255 * splats.opacities[chunk])
        sh0[:] = quantization.round_to_uint8(SH0_STEPS_PER_UNIT * splats.sh[0, chunk] + 127.5)
        log_scales = quantization.compute_log_scales(splats.scales[chunk])
        scales[:] = quantization.round_to_uint8(LOG_SCALE_STEPS_PER_UNIT * (log_scales - MIN_LOG_SCALE))
        largest_index, components = quantization.encode_smallest_three(splats.rotations[chunk].take([1, 2, 3, 0], 1))
        sign_magnitude = (abs(components) * 511).round() + np.float32(512) * (components < 0)
        rotations.view("<u4")[:, 0] = largest_index << 30 | quantization.pack_bits(sign_magnitude, (10, 10, 10))
        buckets = (splats.sh[1:, chunk] * (SHN_STEPS_PER_UNIT / bucket_sizes)).round()
        quantized = (buckets * bucket_sizes + 128).clip(0, 255).astype(np.uint8)
        for channel in range(3):
            shN[:, channel::3] = quantized[..., channel].T

    process_in_chunks(encode_chunk, len(splats), quantization.get_bytes_per_splat(len(splats.sh)))
    extensions, comments = encode_extensions(splats, warn)
    flags = HAS_EXTENSIONS_FLAG * bool(extensions) | ANTIALIASED_FLAG * splats.antialiased
    header = HEADER.pack(MAGIC, WRITTEN_VERSION, len(splats), splats.sh_degree, fractional_bits, flags, 0)
    comment = "\n".join(encode_comments(replace(splats, comments=comments, antialiased=False)))
    _write_gzip(
        path, comment, [memoryview(header), *(section.ravel().data for section in sections), memoryview(extensions)]
    )


def _write_gzip(path: Path, comment: str, buffers: list[memoryview]) -> None:
    """Write the concatenated `buffers`. Python's gzip module can set neither a comment nor the strategy."""
    # Quantized noise has runs but no other repeats, so Z_RLE gives the same size two to three times as fast.
    compressor, checksum = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE), 0
    with path.open("wb") as file:
        file.write(GZIP_HEADER_WITH_COMMENT + comment.encode() + b"\0")
        for data in buffers:
            checksum = zlib.crc32(data, checksum)
            for start in range(0, len(data), IO_CHUNK_BYTES):
                file.write(compressor.compress(data[start : start + IO_CHUNK_BYTES]))
        file.write(compressor.flush() + struct.pack("<II", checksum, sum(map(len, buffers)) % 2**32))


def _get_section_widths(version: int, degree: int) -> list[int]:
    """Return the bytes per splat of the position, opacity, sh0, scale, rotation and shN sections."""
    return [6 if version == 1 else 9, 1, 3, 3, 3 if version < 3 else 4, 3 * (degree + 1) ** 2 - 3]


def _choose_fractional_bits(splats: Splats) -> int:
    """Return the most fractional bits for which 24-bit positions do not overflow.

    Raise InputError if the scales are outside the format's range, or the position step exceeds the median scale.
    """
    largest_scales = np.maximum.reduce(list(splats.scales.T))
    min_scale, max_scale = np.exp(MIN_LOG_SCALE), np.exp(MIN_LOG_SCALE + 255 / LOG_SCALE_STEPS_PER_UNIT)
    if np.mean((largest_scales < min_scale / 2) | (largest_scales > max_scale)) > MAX_OUT_OF_RANGE_FRACTION:
        raise InputError(
            f"SPZ stores scales from {min_scale:.1g} to {max_scale:.0f} units only; rescale the cloud or write PLY"
        )
    max_coordinate = max(float(np.abs(splats.means).max()), 1.0)
    fractional_bits = int(np.floor(np.log2((2**23 - 1) / max_coordinate)))
    if fractional_bits < 0 or 2.0**-fractional_bits > np.median(largest_scales):
        raise InputError(
            f"coordinates reach {max_coordinate:.3g} units, where SPZ's 24-bit positions are coarser than the splats; "
            "crop the cloud or write PLY"
        )
    return fractional_bits


def _read_exactly(stream: Any, size: int) -> bytearray:
    """Read `size` bytes from `stream`, or raise EOFError."""
    data = bytearray()
    while len(data) < size:
        if not (chunk := stream.read(min(size - len(data), IO_CHUNK_BYTES))):
            raise EOFError
        data += chunk
    return data


def _read_zstd_sections(data: bytes, toc_offset: int, stream_count: int, sizes: list[int]) -> Iterator[bytearray]:
    """Yield version 4's sections, of the uncompressed `sizes`. The table of contents is at `toc_offset` in `data`."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:  # Blender's Python, which bundles zstandard
        import zstandard as zstd

    toc = list(struct.iter_unpack("<QQ", data[toc_offset : toc_offset + 16 * stream_count]))
    if [size for _, size in toc][: np.count_nonzero(sizes)] != [size for size in sizes if size]:
        raise EOFError
    start = toc_offset + 16 * stream_count
    for size, (compressed_size, _) in zip(sizes, [*toc, *[(0, 0)] * len(sizes)], strict=False):
        try:
            yield _read_exactly(zstd.open(io.BytesIO(data[start : start + compressed_size])), size)
        except zstd.ZstdError as error:
            raise EOFError from error
        start += compressed_size


def _decode_sections(
    sections: list[NDArray[np.uint8]], version: int, fractional_bits: int, to_ply_axes: NDArray[np.float64]
) -> Splats:
    """Dequantize `sections`. The 3 x 3 matrix `to_ply_axes` is applied to the SH coefficients only."""
    count, sh_count = len(sections[0]), 1 + sections[-1].shape[1] // 3
    means, scales, rotations, opacities, sh = quantization.allocate_splat_arrays(count, sh_count)
    # The SH coefficients are most of the data, so they are rotated while decoding, which avoids a copy.
    shN_transform = compute_sh_transform(to_ply_axes, sh_count)[1:, 1:] / SHN_STEPS_PER_UNIT

    def decode_chunk(chunk: slice) -> None:
        positions, opacity_bytes, sh0, scale_bytes, rotation_bytes, shN = (section[chunk] for section in sections)
        means[chunk] = positions.view("<f2") if version == 1 else _decode_fixed_point(positions, fractional_bits)
        scales[chunk] = np.exp(scale_bytes / np.float32(LOG_SCALE_STEPS_PER_UNIT) + MIN_LOG_SCALE)
        rotations[chunk] = _decode_rotations(rotation_bytes)
        opacities[chunk] = opacity_bytes[:, 0] / np.float32(255)
        sh[0, chunk] = (sh0 - np.float32(127.5)) / SH0_STEPS_PER_UNIT
        for channel in range(3):
            sh[1:, chunk, channel] = shN_transform @ (shN[:, channel::3] - np.float32(128)).T

    process_in_chunks(decode_chunk, count, quantization.get_bytes_per_splat(sh_count))
    return Splats(means, scales, rotations, opacities, sh, up=to_ply_axes.T @ PLY_DIRECTIONS["U"])


def _decode_fixed_point(positions: NDArray[np.uint8], fractional_bits: int) -> NDArray[np.float32]:
    """Decode N x 9 bytes, three signed little-endian 24-bit values per row, to N x 3 coordinates."""
    low, middle, high = positions.reshape(-1, 3).T
    integers = low + np.float32(1 << 8) * middle + np.float32(1 << 16) * high.view(np.int8)
    return integers.reshape(-1, 3) * np.float32(2.0**-fractional_bits)


def _decode_rotations(rotation_bytes: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return wxyz quaternions from one byte each for x, y and z or, since version 3, a smallest-three word."""
    if rotation_bytes.shape[1] == 3:
        xyz = rotation_bytes / np.float32(127.5) - 1
        return quantization.to_unit_quaternions(np.column_stack([np.sqrt((1 - (xyz * xyz).sum(1)).clip(0)), xyz]))
    packed = rotation_bytes.view("<u4")[:, 0]
    fields = quantization.unpack_bits(packed, (1, 9) * 3)
    xyzw = quantization.decode_smallest_three(packed >> 30, (1 - 2 * fields[:, ::2]) * fields[:, 1::2] / 511)
    return xyzw.take([3, 0, 1, 2], 1)
