"""OpenUSD's ParticleField3DGaussianSplat."""

import errno
import os
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np

from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import UP_VECTORS
from snapsplat.core.splats import Splats
from snapsplat.core.transform import compute_rotation_to_z_up
from snapsplat.formats.metadata import encode_comments

EXTENT_SIGMAS = 3  # standard deviations of each splat that the prim's extent covers
PACKAGED_LAYER_NAME = "splats.usdc"
USDZ_ALIGNMENT_BYTES, USDZ_PADDING_FIELD_ID = 64, 0x1986
ZIP_LOCAL_HEADER_BYTES = 30


def write_usd(splats: Splats, path: Path) -> None:
    """Write the coordinates unchanged. If `splats` are neither y-up nor z-up, the prim's transform rotates them."""
    try:
        from pxr import Gf, Tf, Usd, UsdGeom, Vt
        from pxr.UsdVol import ParticleField3DGaussianSplat
    except ImportError as error:
        fix = "pip install 'usd-core>=26.3', or use a Blender from blender.org"
        raise InputError(f"writing USD needs OpenUSD 26.03 or later: {fix}") from error

    stage = Usd.Stage.CreateInMemory()
    field = ParticleField3DGaussianSplat.Define(stage, "/Splats")
    stage.SetDefaultPrim(field.GetPrim())
    is_y_up = np.array_equal(splats.up, UP_VECTORS["y-up"])
    UsdGeom.SetStageUpAxis(stage, "Y" if is_y_up else "Z")
    UsdGeom.SetStageMetersPerUnit(stage, 1)
    if not is_y_up and not np.array_equal(splats.up, UP_VECTORS["z-up"]):
        rotation = Gf.Matrix3d(compute_rotation_to_z_up(splats.up).T.tolist())
        field.AddTransformOp().Set(Gf.Matrix4d().SetRotate(rotation))
    stage.GetRootLayer().comment = "\n".join(encode_comments(splats))
    if splats.origin.any():
        stage.GetRootLayer().customLayerData = {"origin": Gf.Vec3d(*splats.origin)}

    radii = EXTENT_SIGMAS * np.maximum.reduce(list(splats.scales.T))
    extent = [[(axis - radii).min() for axis in splats.means.T], [(axis + radii).max() for axis in splats.means.T]]
    field.CreateExtentAttr(Vt.Vec3fArray.FromNumpy(np.array(extent)))
    field.CreatePositionsAttr(Vt.Vec3fArray.FromNumpy(splats.means))
    field.CreateScalesAttr(Vt.Vec3fArray.FromNumpy(splats.scales))
    field.CreateOrientationsAttr(Vt.QuatfArray.FromNumpy(np.roll(splats.rotations, -1, 1)))  # USD stores xyzw
    field.CreateOpacitiesAttr(Vt.FloatArray.FromNumpy(splats.opacities))
    field.CreateRadianceSphericalHarmonicsDegreeAttr(splats.sh_degree)
    coefficients = Vt.Vec3fArray.FromNumpy(splats.sh.transpose(1, 0, 2).reshape(-1, 3))
    field.CreateRadianceSphericalHarmonicsCoefficientsAttr(coefficients).SetMetadata("elementSize", len(splats.sh))

    is_package = path.suffix.lower() == ".usdz"
    layer_path = path.with_suffix(".usdc") if is_package else path
    try:
        if not stage.GetRootLayer().Export(str(layer_path)):
            raise OSError("OpenUSD could not export the layer")
        if is_package:
            _write_package(layer_path, path)
    except Tf.ErrorException as error:
        message = " ".join(str(error).split())
        code = next((code for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) if os.strerror(code) in message), None)
        raise OSError(code, os.strerror(code) if code else message) from error
    finally:
        if is_package:
            layer_path.unlink(missing_ok=True)


def _write_package(layer_path: Path, path: Path) -> None:
    """Write a USDZ: an uncompressed ZIP archive with aligned data. OpenUSD's ZipFileWriter ignores write errors."""
    member = zipfile.ZipInfo(PACKAGED_LAYER_NAME)
    member.file_size = layer_path.stat().st_size
    if member.file_size * 1.05 > zipfile.ZIP64_LIMIT:  # where zipfile switches to ZIP64, which OpenUSD cannot read
        raise InputError(f"it would take {member.file_size:,} bytes, above the limit of 2 GB for USDZ; write .usdc")
    padding = -(ZIP_LOCAL_HEADER_BYTES + len(PACKAGED_LAYER_NAME) + 4) % USDZ_ALIGNMENT_BYTES
    member.extra = struct.pack("<HH", USDZ_PADDING_FIELD_ID, padding) + bytes(padding)
    with zipfile.ZipFile(path, "w") as archive, archive.open(member, "w") as target, layer_path.open("rb") as source:
        shutil.copyfileobj(source, target)
