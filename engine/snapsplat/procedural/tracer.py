"""Sample lights for a finished scene, and render its radiance and depth."""

from dataclasses import replace

import cv2
import numpy as np

from snapsplat.core.cameras import Camera
from snapsplat.ops.cpu.threads import Float32Array, parallel_for
from snapsplat.procedural.cameras import look_at
from snapsplat.procedural.primitives import MISS_DEPTH, cast_rays, compute_ray_matrix
from snapsplat.procedural.sampling import sample_log_uniform
from snapsplat.procedural.scene_builder import MATERIAL_DTYPE, SceneBuilder
from snapsplat.procedural.shading import LIGHT_DTYPE, SHADOW_MAP_SIZE, RecordArray, shade_rows

FILL_LIGHT_COUNT = 3  # their very soft shadows approximate ambient occlusion
LIGHT_DISTANCE_RATIO = 20  # distance of each shadow camera, in units of the scene's shadow radius


class RayTracer:
    """Renders the scene of `builder` under one key light and FILL_LIGHT_COUNT fill lights, sampled at construction."""

    def __init__(self, builder: SceneBuilder) -> None:
        rng = builder.rng
        self.primitives = np.concatenate(builder.primitives, dtype=builder.primitives[0].dtype)
        self.primitives["inverse_axes"] = np.linalg.inv(self.primitives["axes"])
        self.materials, self.textures = np.array(builder.materials, MATERIAL_DTYPE), np.stack(builder.textures)
        self.sky_material = builder.sky_material
        self.light_falloff = np.zeros(4)
        if builder.lamp_position is not None:
            self.light_falloff = np.append(builder.lamp_position, sample_log_uniform(rng, 0.02, 0.2))
        self.reflection_blur = sample_log_uniform(rng, 0.002, 0.02)  # standard deviation, in image widths
        key_fraction, key_azimuth = rng.uniform(0.15, 0.8), rng.normal(0, 1.2)
        key_color = np.exp(rng.uniform(0, 0.15) * np.array([1, 0, -1]))
        light_specs = [(key_azimuth, 1.7 * key_fraction * key_color, sample_log_uniform(rng, 0.6, 3))]
        fill_color = 0.8 * (1 - key_fraction) / key_color
        light_specs += [(key_azimuth + 1 + 2.1 * i, fill_color, 5.0) for i in range(FILL_LIGHT_COUNT)]
        shadow_casters = self.primitives[self.primitives["casts_shadow"] == 1]
        texel_size, distance = 2 * builder.shadow_radius / SHADOW_MAP_SIZE, LIGHT_DISTANCE_RATIO * builder.shadow_radius
        focal_length, center = distance / texel_size, SHADOW_MAP_SIZE / 2
        lights, shadow_maps = [], []
        for azimuth, color, shadow_sigma in light_specs:
            elevation = rng.uniform(0.5, 1.1)
            direction = np.array(
                [np.sin(azimuth) * np.cos(elevation), -np.cos(azimuth) * np.cos(elevation), np.sin(elevation)]
            )
            pose = look_at(direction * distance, np.zeros(3))
            camera = Camera(SHADOW_MAP_SIZE, SHADOW_MAP_SIZE, focal_length, focal_length, center, center, pose)
            lights.append((direction, color, camera.projection, 1.5 * texel_size))
            depth = np.minimum(cast_rays(shadow_casters, camera)[0], distance + builder.shadow_radius / 2) - distance
            mean, mean_square = (cv2.GaussianBlur(moment, (0, 0), shadow_sigma) for moment in (depth, depth**2))
            variance = np.maximum(mean_square - mean**2, 0) / 8
            # The third channel is unused: it lets shadow maps share the texture sampler.
            shadow_maps.append(np.dstack([mean + distance, variance, mean]).reshape(-1, 3))
        self.lights, self.shadow_maps = np.array(lights, LIGHT_DTYPE), np.array(shadow_maps, np.float32)

    def render_depth(self, camera: Camera) -> Float32Array:
        """Return the z-depth at each pixel center, or inf where the ray misses."""
        depth = cast_rays(self.primitives, camera)[0]
        depth[depth > MISS_DEPTH / 2] = np.inf
        return depth

    def render_radiance(self, camera: Camera) -> Float32Array:
        """Return linear RGB (height x width x 3), including reflections in the plane z = 0."""
        direct = self._shade_primitives(self.primitives, camera)
        radiance, reflectance = direct[..., :3], direct[..., 3:]
        if not reflectance.any():
            return np.ascontiguousarray(radiance)
        # Planar reflection: render at half size from the camera mirrored in z = 0.
        mirrored_camera = replace(camera, pose=np.diag([1, 1, -1, 1]) @ camera.pose).limit_size(camera.width // 2)
        reflection = self._shade_primitives(self.primitives[self.primitives["center"][:, 2] > 0], mirrored_camera)
        reflection_sigma = self.reflection_blur * mirrored_camera.width
        blurred = cv2.resize(cv2.GaussianBlur(reflection, (0, 0), reflection_sigma), (camera.width, camera.height))
        return radiance + reflectance * (blurred[..., :3] - radiance)

    def _shade_primitives(self, primitives: RecordArray, camera: Camera) -> Float32Array:
        """Return linear RGB and mirror reflectance (height x width x 4), with 2 x 2 rays per pixel."""
        supersampled_camera = camera.with_size(2 * camera.width, 2 * camera.height)
        output = np.zeros((camera.height, camera.width, 4), np.float32)
        hits = cast_rays(primitives, supersampled_camera)
        rays = camera.position.copy(), compute_ray_matrix(supersampled_camera)
        surfaces = primitives, self.materials, self.textures, self.sky_material
        lighting = self.lights, self.shadow_maps, self.light_falloff
        parallel_for(shade_rows, camera.height, *hits, *rays, *surfaces, *lighting, output)
        return output
