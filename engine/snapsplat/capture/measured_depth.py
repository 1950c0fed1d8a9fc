"""The locations of the LiDAR depth and confidence maps in the raw exports of phone scanning apps."""

from pathlib import Path

from snapsplat.core.system.file_index import FileIndex


def find_depth_map(image_path: Path, file_index: FileIndex) -> Path | None:
    """Return the depth map that Record3D or Polycam stores with `image_path`, or None."""
    directory = image_path.parent
    if directory.name == "rgbd":
        return file_index.find_path(directory, f"{image_path.stem}.depth")
    is_record3d = directory.name == "rgb" and file_index.find_path(directory.parent, "metadata.json")
    if is_record3d or directory.parent.name == "keyframes":
        return file_index.find_path(directory.parent, f"depth/{image_path.stem}{'.exr' if is_record3d else '.png'}")
    return None


def find_confidence_map(depth_path: Path) -> Path | None:
    """Return ARKit's confidence map for `depth_path`, in which 0 marks unreliable pixels, or None."""
    if depth_path.suffix == ".depth":
        path = depth_path.with_suffix(".conf")
    elif depth_path.parent.parent.name == "keyframes":
        path = depth_path.parent.with_name("confidence") / depth_path.name
    else:
        return None
    return path if path.is_file() else None
