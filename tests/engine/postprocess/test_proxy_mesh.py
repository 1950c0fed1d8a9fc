"""The proxy mesh and `snapsplat mesh`."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

import surface_splats as scene
from snapsplat import InputError, write_splats
from snapsplat.cli.entry_point import run_command
from snapsplat.postprocess.proxy_mesh import build_proxy_mesh
from splat_factories import create_random_splats


def test_the_mesh_file_is_y_up_colored_within_budget_and_on_the_true_surfaces(tmp_path):
    splats, _ = scene.create_surface_splats(floater_count=20)
    write_splats(splats, tmp_path / "in.ply")
    assert run_command(["mesh", str(tmp_path / "in.ply"), "-o", str(tmp_path / "out.glb"), "--max-faces", "4000"]) == 0
    mesh = trimesh.load_mesh(tmp_path / "out.glb", process=False)
    mesh.apply_transform(trimesh.transformations.rotation_matrix(np.pi / 2, (1, 0, 0)))
    assert 3000 < len(mesh.faces) <= 4000
    distances = scene.compute_surface_distances(trimesh.sample.sample_surface(mesh, 2000, seed=0)[0])
    assert np.median(distances) < 0.002 * scene.CAMERA_DISTANCE
    assert np.percentile(distances, 99) < 0.01 * scene.CAMERA_DISTANCE
    floor_area, ball_area = (2 * scene.FLOOR_HALF_SIZE) ** 2, 4 * np.pi * scene.BALL_RADIUS**2
    assert mesh.area == pytest.approx(2 * (floor_area + ball_area), rel=0.15) and mesh.volume > 0
    top_index = np.linalg.norm(mesh.vertices - (0, 0, 1), axis=1).argmin()
    np.testing.assert_allclose(mesh.visual.vertex_colors[top_index, :3] / 255, (0.604, 0.033, 0.033), atol=0.01)


def test_a_thick_layer_of_faint_splats_gives_a_smooth_mesh_where_it_becomes_opaque():
    count, layer_sigma = 20_000, 0.06
    radii = np.random.default_rng(0).normal(1, layer_sigma, (count, 1))
    means = (radii * scene.create_sphere_directions(count)).astype(np.float32)
    splats = create_random_splats(count, 0, size=0.07, means=means, opacities=np.full(count, 0.25, np.float32))
    vertex_radii = np.linalg.norm(build_proxy_mesh(splats, 10_000).vertices, axis=1)
    outer_radii = vertex_radii[vertex_radii > 1]
    # The layer's optical depth is about 9, and its sigma 0.075 with the splats' size. It absorbs half at 1.4 sigma.
    assert np.median(outer_radii) == pytest.approx(1.105, abs=0.03)
    assert outer_radii.std() < layer_sigma / 4


def test_splats_without_an_opaque_surface_are_refused():
    splats = create_random_splats(size=1e-4)
    for cloud in (splats, replace(splats, background=np.ones(len(splats), bool))):
        with pytest.raises(InputError, match="no opaque surface"):
            build_proxy_mesh(cloud, 1000)
