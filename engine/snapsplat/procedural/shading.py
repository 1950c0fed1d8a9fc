"""Shade ray hits with mipmapped textures, directional lights and variance shadow maps."""

import numpy as np
from numpy.typing import NDArray

from snapsplat.ops.cpu.threads import Float32Array, jit_inline, jit_kernel
from snapsplat.procedural.primitives import (
    Float64Array,
    Vector,
    add_scaled,
    compute_normal,
    dot_product,
    normalize_vector,
    transform_vector,
)
from snapsplat.procedural.textures import MIP_LEVEL_COUNT, TEXTURE_SIZE

SHADOW_MAP_SIZE = 256  # texels per side
AMBIENT_INTENSITY = 0.15  # indirect light, most of it from the ground
LIGHT_DTYPE = np.dtype(
    [
        ("direction", np.float64, 3),  # unit vector toward the light
        ("color", np.float64, 3),
        ("projection", np.float64, (3, 4)),  # from the world to the shadow map
        ("bias", np.float64),  # shadow bias, in meters
    ]
)

RecordArray = NDArray[np.void]


@jit_inline
def _sample_bilinear(texels: Float32Array, texture_index: int, offset: int, size: int, u: float, v: float) -> Vector:
    """Sample a repeating `size` x `size` image stored in row-major order from `texels[texture_index, offset]`."""
    x, y = int(np.floor(u - 0.5)), int(np.floor(v - 0.5))
    s, t, wrap_mask = u - 0.5 - x, v - 0.5 - y, size - 1
    total = 0.0, 0.0, 0.0
    for dy in range(2):
        for dx in range(2):
            index = np.uint64(offset + ((y + dy) & wrap_mask) * size + ((x + dx) & wrap_mask))
            texel = texels[texture_index, index, 0], texels[texture_index, index, 1], texels[texture_index, index, 2]
            total = add_scaled(total, texel, (s if dx else 1 - s) * (t if dy else 1 - t))
    return total


@jit_inline
def _compute_albedo(material: np.void, textures: Float32Array, u: float, v: float, footprint: float) -> Vector:
    """Modulate the material's color by its two textures, filtered trilinearly. `u`, `v`, `footprint` are in meters."""
    total = 0.0, 0.0, 0.0
    for layer in range(2):
        density, contrast = material["density"][layer], material["contrast"][layer]
        footprint_texels, level, offset = footprint * density, 0, 0
        while footprint_texels >= 2 and level < MIP_LEVEL_COUNT - 2:
            offset += (TEXTURE_SIZE >> level) ** 2
            footprint_texels, density, level = footprint_texels / 2, density / 2, level + 1
        texture_index, size = material["textures"][layer], TEXTURE_SIZE >> level
        coarse_weight = min(max(footprint_texels - 1, 0.0), 1.0)
        fine = _sample_bilinear(textures, texture_index, offset, size, u * density, v * density)
        total = add_scaled(total, fine, contrast * (1 - coarse_weight))
        if coarse_weight > 0:
            coarse = _sample_bilinear(
                textures, texture_index, offset + size**2, size // 2, u * density / 2, v * density / 2
            )
            total = add_scaled(total, coarse, contrast * coarse_weight)
        u, v = 0.8 * u + 0.6 * v, 0.8 * v - 0.6 * u
    luminance, warm_chroma, green_chroma = total[0], total[1] * material["chroma"], total[2] * material["chroma"] / 2
    color = material["color"]
    return (
        color[0] * _approximate_exp(luminance + warm_chroma),
        color[1] * _approximate_exp(luminance + green_chroma),
        color[2] * _approximate_exp(luminance - warm_chroma),
    )


@jit_inline
def _approximate_exp(x: float) -> float:
    """Return exp(asinh(x)), which matches exp near 0, is cheaper, and grows only linearly."""
    return x + np.sqrt(1 + x * x)


@jit_inline
def _compute_light_visibility(light: np.void, shadow_maps: Float32Array, light_index: int, point: Vector) -> float:
    """Return the unshadowed fraction of `light` at `point`, from Chebyshev's bound on its variance shadow map."""
    u, v, z = add_scaled(transform_vector(light["projection"], point), light["projection"][:, 3], 1.0)
    u, v = u / z, v / z
    border_fade = min(u, v, SHADOW_MAP_SIZE - u, SHADOW_MAP_SIZE - v) / 16
    if border_fade <= 0:
        return 1.0
    mean, variance, _ = _sample_bilinear(shadow_maps, light_index, 0, SHADOW_MAP_SIZE, u, v)
    variance += light["bias"] ** 2
    return 1 - min(border_fade, 1.0) * (1 - (variance / (variance + max(z - mean, 0.0) ** 2)) ** 2)


@jit_kernel
def shade_rows(
    start_row: int,
    stop_row: int,
    depth: Float32Array,
    hit_indices: NDArray[np.int32],
    camera_position: Float64Array,
    ray_matrix: Float64Array,
    primitives: RecordArray,
    materials: RecordArray,
    textures: Float32Array,
    sky_material: int,
    lights: RecordArray,
    shadow_maps: Float32Array,
    light_falloff: Float64Array,
    output: Float32Array,
) -> None:
    """Add linear RGB and mirror reflectance to a range of rows of `output`.

    `depth` and `hit_indices` have 2 x 2 samples per pixel. As in MSAA, each primitive is shaded once per pixel.
    `light_falloff` holds the center (x, y, z) and the coefficient of a quadratic attenuation of diffuse light.
    """
    pixel_angle = 2 * np.sqrt(ray_matrix[0, 0] ** 2 + ray_matrix[1, 0] ** 2 + ray_matrix[2, 0] ** 2)
    for y in range(start_row, stop_row):
        for x in range(output.shape[1]):
            shaded_bits = 0
            for sample in range(4):
                if shaded_bits >> sample & 1:
                    continue
                hit_index = hit_indices[2 * y + sample // 2, 2 * x + sample % 2]
                sample_count, coord_sum = 0, (0.0, 0.0, 0.0)
                for other_sample in range(sample, 4):
                    row, column = 2 * y + other_sample // 2, 2 * x + other_sample % 2
                    if hit_indices[row, column] == hit_index:
                        shaded_bits, sample_count = shaded_bits | 1 << other_sample, sample_count + 1
                        sample_depth = depth[row, column] if hit_index >= 0 else 1.0
                        coord_sum = add_scaled(coord_sum, (column + 0.5, row + 0.5, 1.0), sample_depth)
                ray = transform_vector(ray_matrix, coord_sum)
                view_direction, reflectance = normalize_vector(ray), 0.0
                if hit_index < 0:
                    material, sky_height = materials[sky_material], abs(view_direction[2]) + 0.2
                    u, v = view_direction[0] / sky_height, view_direction[1] / sky_height
                    footprint = pixel_angle / sky_height
                    point = normal = view_direction
                    view_cosine = 1.0
                else:
                    primitive, point = primitives[hit_index], add_scaled(camera_position, ray, 1 / sample_count)
                    material, normal = materials[primitive["material"]], compute_normal(primitive, point)
                    view_cosine = -dot_product(normal, view_direction)
                    if view_cosine < -0.2:
                        normal, view_cosine = add_scaled((0.0, 0.0, 0.0), normal, -1.0), -view_cosine
                    # Box mapping: project along the dominant axis of the normal in texture space.
                    to_texture = primitive["world_to_texture"]
                    nx, ny, nz = transform_vector(to_texture, normal)
                    px, py, pz = add_scaled(transform_vector(to_texture, point), to_texture[:, 3], 1.0)
                    u, v = (px, py) if 1.5 * abs(nz) > max(abs(nx), abs(ny)) else (py if abs(nx) > abs(ny) else px, -pz)
                    footprint = 0.7 * pixel_angle * coord_sum[2] / sample_count / np.sqrt(max(view_cosine, 0.03))
                albedo = _compute_albedo(material, textures, u, v, footprint)
                if hit_index < 0:
                    haze = materials[sky_material]["color"][2] * 0.6 * (1 - abs(view_direction[2])) ** 6
                    diffuse, specular = (1.0, 1.0, 1.0), (haze, haze, 0.5 * haze)
                else:
                    ambient = AMBIENT_INTENSITY * (1 - 0.3 * normal[2])
                    diffuse, specular = (ambient, ambient, ambient), (0.0, 0.0, 0.0)
                    for i in range(len(lights)):
                        light = lights[i]
                        light_direction = light["direction"][0], light["direction"][1], light["direction"][2]
                        irradiance = dot_product(normal, light_direction)
                        if irradiance > 0:
                            biased_point = add_scaled(point, normal, light["bias"])
                            irradiance *= _compute_light_visibility(light, shadow_maps, i, biased_point)
                            diffuse = add_scaled(diffuse, light["color"], irradiance)
                            if material["specular"] > 0:
                                half_vector = normalize_vector(add_scaled(light_direction, view_direction, -1.0))
                                lobe_distance = material["shininess"] * (1 - dot_product(normal, half_vector))
                                highlight = irradiance * material["specular"] * 0.4 / (1 + lobe_distance) ** 3
                                specular = add_scaled(specular, light["color"], highlight)
                    offset = add_scaled(point, light_falloff, -1.0)
                    attenuation = (1 + 9 * light_falloff[3]) / (1 + light_falloff[3] * dot_product(offset, offset))
                    emission = material["emission"]
                    diffuse = add_scaled((emission, emission, emission), diffuse, attenuation)
                    reflectance = material["reflectance"] * (0.1 + 0.9 * (1 - view_cosine) ** 4) * (normal[2] > 0.9)
                for channel in range(3):
                    output[y, x, channel] += (albedo[channel] * diffuse[channel] + specular[channel]) * sample_count / 4
                output[y, x, 3] += reflectance * sample_count / 4
