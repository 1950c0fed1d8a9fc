"""Writers of third-party camera files, each in that tool's conventions, and camera comparisons."""

import json

import cv2
import numpy as np
import pycolmap

import synthetic
from snapsplat.core.distortion import distort_points

IMAGE_SIZE = (64, 48)
IMAGE_NAMES = ("café 1.png", "café 2.png", "café 10.png")


def create_cameras():
    """Return the three cameras that every writer stores."""
    return [synthetic.create_camera(degrees, IMAGE_SIZE, roll=degrees / 2) for degrees in (-20, 5, 30)]


def write_images(directory, names=IMAGE_NAMES):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        synthetic.write_png(directory / name, np.zeros((IMAGE_SIZE[1], IMAGE_SIZE[0], 3), np.uint8))


def project_points(view, points):
    """Return the pixel coordinates of the world `points` in `view`, including its distortion."""
    camera = view.camera
    camera_points = (np.asarray(points) - camera.position) @ camera.pose[:3, :3]
    x, y = (camera_points[:, :2] / camera_points[:, 2:]).T
    x, y = distort_points(view.lens, x, y) if view.lens else (x, y)
    return np.column_stack([x * camera.fx + camera.cx, y * camera.fy + camera.cy])


def create_points_in_view(camera, half_width=0.4):
    """Return a 7 x 7 grid of world points at depth 3. `half_width` is in normalized image coordinates."""
    grid = np.linspace(-half_width, half_width, 7)
    return np.array([(3 * x, 2 * y, 3, 1) for x in grid for y in grid]) @ camera.pose[:3].T


def compute_max_rotation_error_degrees(actual, expected):
    """Return the largest error in the relative rotation of any two cameras."""
    pairs = [(a.pose[:3, :3], b.pose[:3, :3]) for a, b in zip(actual, expected, strict=True)]
    errors = [
        cv2.Rodrigues((actual_a.T @ actual_b).T @ expected_a.T @ expected_b)[0]
        for actual_a, expected_a in pairs
        for actual_b, expected_b in pairs
    ]
    return np.degrees(np.linalg.norm(errors, axis=(1, 2)).max())


def assert_cameras_equal(actual, expected, tolerance=1e-6):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        assert (a.width, a.height) == (b.width, b.height)
        np.testing.assert_allclose(a.intrinsics, b.intrinsics, atol=tolerance)
        np.testing.assert_allclose(a.pose, b.pose, atol=tolerance)


def format_numbers(values):
    return " ".join(repr(float(value)) for value in np.ravel(values))


def create_colmap_model(cameras, names, model="PINHOLE", parameters=None):
    reconstruction = pycolmap.Reconstruction()
    for image_id, (camera, name) in enumerate(zip(cameras, names, strict=True), 1):
        params = parameters or [camera.fx, camera.fy, camera.cx, camera.cy]
        reconstruction.add_camera_with_trivial_rig(
            pycolmap.Camera(camera_id=image_id, model=model, width=camera.width, height=camera.height, params=params)
        )
        image = pycolmap.Image(image_id=image_id, camera_id=image_id, name=name)
        reconstruction.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.linalg.inv(camera.pose)[:3]))
    return reconstruction


def write_colmap_text(directory):
    write_images(directory / "images")
    (directory / "sparse/0").mkdir(parents=True)
    create_colmap_model(create_cameras(), IMAGE_NAMES).write_text(directory / "sparse/0")
    return directory / "sparse/0/images.txt"


def write_colmap_binary(directory):
    write_images(directory / "images")
    create_colmap_model(create_cameras(), IMAGE_NAMES).write_binary(directory)
    return directory / "images.bin"


def write_transforms_json(directory, **top_level_fields):
    write_images(directory / "images")
    frames = [
        {"file_path": f"images\\{name}", "transform_matrix": (camera.pose * [1, -1, -1, 1]).tolist()}
        for camera, name in zip(create_cameras(), IMAGE_NAMES, strict=True)
    ]
    width, height = IMAGE_SIZE
    document = {"w": width, "h": height, "fl_x": create_cameras()[0].fx, **top_level_fields, "frames": frames}
    (directory / "transforms.json").write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding="utf-8")
    return directory / "transforms.json"


def write_nerf_synthetic(directory):
    write_images(directory / "train")
    frames = [
        {"file_path": f"./train/{name[:-4]}", "transform_matrix": (camera.pose * [1, -1, -1, 1]).tolist()}
        for camera, name in zip(create_cameras(), IMAGE_NAMES, strict=True)
    ]
    document = {"camera_angle_x": 2 * np.arctan(IMAGE_SIZE[0] / 2 / create_cameras()[0].fx), "frames": frames}
    (directory / "transforms_train.json").write_text(json.dumps(document, indent=1))
    return directory / "transforms_train.json"


def write_llff(directory):
    write_images(directory / "images_4", ("a.png", "b.png", "c.png"))
    rows = []
    for camera in create_cameras():
        x, y, z, position = camera.pose[:3].T
        rows.append([*np.column_stack([y, x, -z, position, [camera.height, camera.width, camera.fx]]).ravel(), 1, 10])
    np.save(directory / "poses_bounds.npy", rows)
    return directory / "poses_bounds.npy"


def write_realestate(directory):
    write_images(directory / "clip", ("100.png", "200.png", "300.png"))
    lines = [
        f"{number}00 {camera.fx / camera.width} {camera.fy / camera.height} 0.5 0.5 0 0 "
        + format_numbers(np.linalg.inv(camera.pose)[:3])
        for number, camera in enumerate(create_cameras(), 1)
    ]
    (directory / "clip.txt").write_text("\n".join(["https://example.com/watch", *lines]))
    return directory / "clip.txt"


def write_metashape(directory, calibration_xml="", sensor_type="frame"):
    """Store the cameras in a chunk with a rotation, a translation and scale 2. Add one unaligned camera, `blurred`."""
    write_images(directory)
    rotation, translation = cv2.Rodrigues(np.array([0.3, -1.0, 0.5]))[0], np.array([10.0, 20, 30])
    elements = ""
    for camera, name in zip(create_cameras(), IMAGE_NAMES, strict=True):
        pose = np.eye(4)
        pose[:3] = rotation.T @ np.column_stack([camera.pose[:3, :3], (camera.position - translation) / 2])
        transform = f"<transform>{format_numbers(pose)}</transform>"
        elements += f'<camera sensor_id="0" label="{name[:-4]}">{transform}</camera>\n'
    text = f"""<?xml version="1.0" encoding="UTF-8"?>
<document version="1.5.0"><chunk><sensors><sensor id="0" type="{sensor_type}"><resolution width="64" height="48"/>
<calibration class="initial"><f>1</f></calibration>
<calibration class="adjusted"><f>{create_cameras()[0].fx}</f>{calibration_xml}</calibration></sensor></sensors>
<cameras><group>{elements}</group><camera sensor_id="0" label="blurred"/></cameras>
<transform><rotation>{format_numbers(rotation)}</rotation>
<translation>{format_numbers(translation)}</translation><scale>2</scale></transform>
</chunk></document>"""
    (directory / "cameras.xml").write_text(text, encoding="utf-8")
    return directory / "cameras.xml"


def write_realitycapture(directory, attributes='x:DistortionModel="division"'):
    write_images(directory)
    for camera, name in zip(create_cameras(), IMAGE_NAMES, strict=True):
        focal_mm, position = camera.fx / camera.width * 36, format_numbers(camera.position)
        (directory / name).with_suffix(".xmp").write_text(
            f"""<meta xmlns:x="http://www.capturingreality.com/ns/xcr/1.1#">
<Description x:FocalLength35mm="{focal_mm}" x:Position="{position}" {attributes}>
<x:Rotation>{format_numbers(np.linalg.inv(camera.pose)[:3, :3])}</x:Rotation></Description></meta>"""
        )
    return (directory / IMAGE_NAMES[0]).with_suffix(".xmp")


def write_meshroom(directory, version=("1", "2", "6"), **calibration_fields):
    write_images(directory / "photos")
    views, poses = [], []
    for index, (camera, name) in enumerate(zip(create_cameras(), IMAGE_NAMES, strict=True)):
        views.append({"poseId": str(index), "intrinsicId": "7", "path": f"D:/elsewhere/photos/{name}"})
        rotation = np.linalg.inv(camera.pose)[:3, :3].ravel(order="F")
        transform = {"rotation": format_numbers(rotation).split(), "center": format_numbers(camera.position).split()}
        poses.append({"poseId": str(index), "pose": {"transform": transform}})
    calibration = {"intrinsicId": "7", "width": "64", "height": "48", "type": "pinhole", "sensorWidth": "32"}
    calibration |= {"focalLength": str(create_cameras()[0].fx / 2), "principalPoint": ["-0.5", "-0.5"]}
    calibration |= calibration_fields
    document = {"version": version, "views": views[::-1], "intrinsics": [calibration], "poses": poses}
    (directory / "cameras.sfm").write_text(json.dumps(document, indent=1))
    return directory / "cameras.sfm"


def write_inria_cameras(directory):
    write_images(directory / "images")
    entries = [
        {"id": 0, "img_name": name[:-4], "width": camera.width, "height": camera.height, "fy": camera.fy}
        | {"fx": camera.fx, "position": camera.position.tolist(), "rotation": camera.pose[:3, :3].tolist()}
        for camera, name in zip(create_cameras(), IMAGE_NAMES, strict=True)
    ]
    (directory / "cameras.json").write_text(json.dumps(entries[::-1]))
    return directory / "cameras.json"


def write_realitycapture_csv(directory, header="#name,x,y,alt,heading,pitch,roll,f,px,py,k1,k2,k3,k4,t1,t2"):
    """The OpenGL camera-to-world rotation is Rz(-heading) Rx(pitch) Ry(roll)."""
    write_images(directory / "images")
    lines = [header]
    for camera, name in zip(create_cameras(), IMAGE_NAMES, strict=True):
        r = camera.pose[:3, :3] * [1, -1, -1]
        angles = np.degrees([np.arctan2(r[0, 1], r[1, 1]), np.arcsin(r[2, 1]), np.arctan2(-r[2, 0], r[2, 2])])
        values = [*camera.position, *angles, camera.fx / camera.width * 36, *[0] * 8]
        lines.append(",".join([name, *format_numbers(values).split()]))
    (directory / "cameras.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return directory / "cameras.csv"


def write_record3d(directory, cameras=None, is_r3d=False):
    """Write an EXR + JPG export, or an unzipped .r3d file, with black images and without depth maps."""
    cameras, poses = cameras or create_cameras(), []
    write_images(directory / ("rgbd" if is_r3d else "rgb"), [f"{index}.jpg" for index in range(len(cameras))])
    for camera in cameras:
        poses.append([*pycolmap.Rotation3d(camera.pose[:3, :3] * [1, -1, -1]).quat, *camera.position])  # xyzw
    document = {"poses": poses, "w": camera.width, "h": camera.height, "K": camera.intrinsics.T.ravel().tolist()}
    (path := directory / ("metadata" if is_r3d else "metadata.json")).write_text(json.dumps(document))
    return path


def write_polycam(directory, cameras=None, prefix=""):
    """Write a raw export with black images and without depth maps. `prefix` is "" or "corrected_"."""
    (camera_directory := directory / f"keyframes/{prefix}cameras").mkdir(parents=True)
    for index, camera in enumerate(cameras or create_cameras()):
        write_images(directory / f"keyframes/{prefix}images", [f"{99 + index}.jpg"])
        fields = {key: value for key, value in vars(camera).items() if key != "pose"}
        fields |= {f"t_{i}{j}": value for (i, j), value in np.ndenumerate(camera.pose[:3] * [1, -1, -1, 1])}
        (camera_directory / f"{99 + index}.json").write_text(json.dumps(fields, indent=1))
    return camera_directory / "99.json"


TEXT_WRITERS = (
    write_inria_cameras,
    write_realitycapture_csv,
    write_record3d,
    write_polycam,
    write_transforms_json,
    write_nerf_synthetic,
    write_colmap_text,
    write_realestate,
    write_metashape,
    write_realitycapture,
    write_meshroom,
)
WRITERS = (*TEXT_WRITERS, write_colmap_binary, write_llff)
