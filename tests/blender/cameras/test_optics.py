"""The stored `optics` JSON. A .blend stores a hash of it, so any change would mark saved reconstructions outdated.

The expected texts are those that format 1 stores for the same camera.
"""

import bpy
import pytest
from bl_ext.user_default.snapsplat.addon.cameras.conversion import serialize_camera
from bl_ext.user_default.snapsplat.addon.cameras.optics import parse_optics, serialize_optics

POSE_JSON = "[[1.0, 0.0, 0.0, 1.0], [0.0, -1.0, 0.0, 2.0], [0.0, 0.0, -1.0, 3.0], [0.0, 0.0, 0.0, 1.0]]"
DISTORTION_JSON = '{"model": "opencv", "coefficients": [-0.1, 0.01, 0.0, 0.0]}'
UNCALIBRATED_JSON = (
    '{"camera": {"width": 1920, "height": 1080, "fx": 3840.0, "fy": 3840.0, "cx": 480.0, "cy": 540.0, "pose": '
    + POSE_JSON
    + '}, "lens": null, "layout": {"method": "CROP", "scale": 1.5, "offset": [0.25, -0.5], "rotation": 0.25}}'
)
CALIBRATED_JSON = (
    '{"camera": {"width": 64, "height": 48, "fx": 128.0, "fy": 128.0, "cx": 16.0, "cy": 24.0, "pose": '
    + POSE_JSON
    + '}, "lens": '
    + DISTORTION_JSON
    + ', "upright": true}'
)


@pytest.fixture
def camera():
    obj = bpy.data.objects.new("Camera", bpy.data.cameras.new("Camera"))
    bpy.context.scene.collection.objects.link(obj)
    obj.location, obj.data.lens, obj.data.shift_x = (1, 2, 3), 72, 0.25
    background = obj.data.background_images.new()
    background.image, background.frame_method = bpy.data.images.new("Image", 4, 4), "CROP"
    background.scale, background.offset, background.rotation = 1.5, (0.5, -1), 0.25
    bpy.context.view_layer.update()
    return obj


def test_an_uncalibrated_camera_is_serialized_in_format_1(camera):
    assert serialize_camera(camera, bpy.context.scene, None) == UNCALIBRATED_JSON


def test_a_calibrated_camera_is_serialized_in_format_1(camera):
    calibration = camera.data.snapsplat
    calibration.photo = calibration.backdrop = camera.data.background_images[0].image
    calibration.size, calibration.lens, calibration.upright = (64, 48), DISTORTION_JSON, True
    assert serialize_camera(camera, bpy.context.scene, None) == CALIBRATED_JSON


@pytest.mark.parametrize("text", [UNCALIBRATED_JSON, CALIBRATED_JSON], ids=["uncalibrated", "calibrated"])
def test_parsing_keeps_every_field(text):
    assert serialize_optics(parse_optics(text)) == text
