"""Picking points on a cloud, Set Ground and Set Scale."""

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.splats import picking
from mathutils import Euler, Matrix, Vector

import synthetic
from blender_session import get_world_positions, reconstruct_capture

TILT_MATRIX = Matrix.LocRotScale((1, 2, 3), Euler((2.5, 0.3, 1)), (0.3,) * 3)
FLOOR_POINTS = [TILT_MATRIX @ Vector(point) for point in [(0, 0, 0), (1, 0, 0), (0, 1, 0)]]


@pytest.mark.parametrize("order", [1, -1])
def test_set_ground_and_set_scale_restore_the_heights(order):
    obj = reconstruct_capture()
    heights = get_world_positions(obj)[:, 2]
    obj.parent.matrix_world = TILT_MATRIX
    bpy.context.view_layer.update()
    bpy.ops.snapsplat.set_ground(**dict(zip(("first", "second", "third"), FLOOR_POINTS[::order], strict=True)))
    endpoints = [obj.parent.matrix_world @ Vector(point) for point in [(0, 0, 0.5), (2, 0, 0.5)]]
    bpy.ops.snapsplat.set_scale(first=endpoints[0], second=endpoints[1], distance=2)
    assert np.allclose(get_world_positions(obj)[:, 2], heights, atol=1e-3)


def test_collinear_or_identical_points_are_rejected():
    reconstruct_capture()
    with pytest.raises(RuntimeError, match="one line"):
        bpy.ops.snapsplat.set_ground(first=(0, 0, 0), second=(1, 1, 1), third=(2, 2, 2))
    with pytest.raises(RuntimeError, match="the same"):
        bpy.ops.snapsplat.set_scale(first=(1, 1, 1), second=(1, 1, 1))


def test_picking_returns_the_nearest_surface():
    obj, camera = reconstruct_capture(), bpy.context.scene.camera
    camera_matrix = camera.calc_matrix_camera(bpy.context.evaluated_depsgraph_get(), x=800, y=600)
    projection = camera_matrix @ camera.matrix_world.inverted()
    camera_direction = (camera.matrix_world.translation - Vector(synthetic.BALL_CENTER)).normalized()
    expected = Vector(synthetic.BALL_CENTER) + synthetic.BALL_RADIUS * camera_direction
    assert (picking.pick_point(obj, projection, (800, 600), (400, 300)) - expected).length < 0.1
    assert picking.pick_point(obj, projection, (800, 600), (4000, 300)) is None
