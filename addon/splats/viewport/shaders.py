"""The shaders of the viewport's passes. `GPUShaderCreateInfo` translates them for OpenGL, Vulkan and Metal.

Every pass draws quads, whose vertex attribute `corner` is (-1 or 1, -1 or 1). The projection and the blending equal the
engine's, in `snapsplat.rasterizer`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gpu

from snapsplat.core.spherical_harmonics import evaluate_sh_basis
from snapsplat.core.splats import SH_DC

from .textures import TEXTURE_WIDTH

DEFINES = {
    "TEXTURE_WIDTH": TEXTURE_WIDTH,
    "ALPHA_THRESHOLD": 1 / 255,
    "MAX_ALPHA": 0.999,
    "EPS2D": 0.3,  # px^2
    "MAX_JACOBIAN_NDC": 1.3,
}
FULL_SCREEN_VERTEX = "void main() { gl_Position = vec4(corner, 0.0, 1.0); }"

PROJECT_VERTEX = """
void main() {
  float row = float(first_row) + (0.5 + 0.5 * corner.y) * float(row_count);
  gl_Position = vec4(corner.x, 2.0 * row / float(target_row_count) - 1.0, 0.0, 1.0);
}
"""
PROJECT_FRAGMENT = """
vec3 rotate_inverse(vec4 wxyz, vec3 v) { return v + 2.0 * cross(wxyz.yzw, cross(wxyz.yzw, v) - wxyz.x * v); }

void main() {
  ivec2 texel = ivec2(gl_FragCoord.xy) - ivec2(0, first_row);
  ivec2 plane = ivec2(0, row_count);
  vec4 mean = texelFetch(geometry, texel, 0);
  vec4 clip = object_to_clip * vec4(mean.xyz, 1.0);
  vec3 ndc = clip.xyz / clip.w;
  out_center = vec4(0.0);
  out_shape = vec4(0.0);
  out_color = vec4(0.0);
  if (!(clip.w > 0.0 && abs(ndc.z) < 1.0 && mean.w > ALPHA_THRESHOLD)) {
    return;
  }

  /* p and q are the rows of J R S, where J is the Jacobian of the pixel coordinates. */
  vec3 scale = texelFetch(geometry, texel + plane, 0).xyz;
  vec4 rotation = texelFetch(geometry, texel + 2 * plane, 0);
  mat4 rows = transpose(object_to_clip);
  vec2 clamped = clamp(ndc.xy, vec2(-MAX_JACOBIAN_NDC), vec2(MAX_JACOBIAN_NDC));
  vec2 focal = 0.5 * viewport_size / clip.w;
  vec3 p = rotate_inverse(rotation, rows[0].xyz - clamped.x * rows[3].xyz) * scale * focal.x;
  vec3 q = rotate_inverse(rotation, rows[1].xyz - clamped.y * rows[3].xyz) * scale * focal.y;
  float xx = dot(p, p) + EPS2D;
  float yy = dot(q, q) + EPS2D;
  float xy = dot(p, q);
  float major_variance = 0.5 * (xx + yy) + length(vec2(0.5 * (xx - yy), xy));
  /* By Lagrange's identity, since xx * yy - xy * xy cancels for an elongated splat. */
  float minor_variance = (dot(cross(p, q), cross(p, q)) + EPS2D * (xx + yy - EPS2D)) / major_variance;
  vec2 axis = xx > yy ? vec2(major_variance - yy, xy) : vec2(xy, major_variance - xx);
  axis = dot(axis, axis) > 1e-20 ? normalize(axis) : vec2(1.0, 0.0);

  vec3 direction = normalize(mean.xyz * eye.w - eye.xyz);
  vec3 color = vec3(0.5);
  SH_TERMS
  out_center = vec4(ndc, mean.w);
  out_shape = vec4(axis, sqrt(major_variance), sqrt(minor_variance));
  out_color = vec4(max(color, vec3(0.0)), 1.0);
}
"""

COPY_DEPTH_FRAGMENT = """
void main() {
  gl_FragDepth = texelFetch(scene_depth, ivec2(gl_FragCoord.xy), 0).x;
  out_color = vec4(0.0);
}
"""

ERASE_DEPTH_VERTEX = """
void main() {
  vec3 point = texelFetch(points, ivec2(gl_InstanceID % TEXTURE_WIDTH, gl_InstanceID / TEXTURE_WIDTH), 0).xyz;
  vec4 clip = object_to_clip * vec4(point, 1.0);
  float depth = 0.5 + 0.5 * clip.z / clip.w;
  depth_range = vec2(depth - depth_offset / clip.w - 4e-7, depth + 4e-7);
  gl_Position = clip.w > 0.0 ? vec4(clip.xy / clip.w + corner * radius_ndc, 0.0, 1.0) : vec4(2.0, 2.0, 0.0, 1.0);
}
"""
ERASE_DEPTH_FRAGMENT = """
void main() {
  float depth = texelFetch(scene_depth, ivec2(gl_FragCoord.xy), 0).x;
  if (depth < depth_range.x || depth > depth_range.y) {
    discard;
  }
  gl_FragDepth = 1.0;
  out_color = vec4(0.0);
}
"""

BLEND_VERTEX = """
void main() {
  int index = int(texelFetch(order, ivec2(gl_InstanceID % TEXTURE_WIDTH, gl_InstanceID / TEXTURE_WIDTH), 0).x);
  ivec2 texel = ivec2(index % TEXTURE_WIDTH, index / TEXTURE_WIDTH);
  vec4 center = texelFetch(centers, texel, 0);
  vec4 shape = texelFetch(shapes, texel, 0);
  splat_color = vec4(texelFetch(colors, texel, 0).rgb, center.w);
  /* The quad ends where alpha falls to ALPHA_THRESHOLD. That of a culled splat has no area. */
  offset_sigmas = corner * sqrt(2.0 * log(max(center.w / (ALPHA_THRESHOLD), 1.0)));
  vec2 offset_px = shape.xy * shape.z * offset_sigmas.x + vec2(-shape.y, shape.x) * shape.w * offset_sigmas.y;
  gl_Position = vec4(center.xy + 2.0 * offset_px / viewport_size, center.z, 1.0);
}
"""
BLEND_FRAGMENT = """
void main() {
  float alpha = min(splat_color.a * exp(-0.5 * dot(offset_sigmas, offset_sigmas)), MAX_ALPHA);
  out_color = vec4(splat_color.rgb, 1.0) * (alpha > ALPHA_THRESHOLD ? alpha : 0.0);
}
"""

# Splats are blended as sRGB values, as they were optimized. Blender displays its overlay buffer with a gamma of 2.2.
COMPOSITE_FRAGMENT = """
void main() {
  vec4 blended = texelFetch(image, ivec2(gl_FragCoord.xy), 0);
  vec3 srgb = clamp(blended.rgb / max(blended.a, 1e-4), vec3(0.0), vec3(1.0));
  out_color = vec4(pow(srgb, vec3(2.2)), 1.0) * (min(blended.a, 1.0) * opacity);
}
"""


@dataclass(frozen=True)
class Expression:
    """GLSL source that supports arithmetic, so that `evaluate_sh_basis` can generate the shader's polynomials."""

    source: str

    def __mul__(self, other: Any) -> "Expression":
        return self._combine("*", other)

    def __sub__(self, other: Any) -> "Expression":
        return self._combine("-", other)

    def __neg__(self) -> "Expression":
        return self * -1

    __rmul__ = __mul__

    def _combine(self, operator: str, other: Any) -> "Expression":
        return Expression(
            f"({self.source} {operator} {other.source if isinstance(other, Expression) else float(other)})"
        )


class Shaders:
    """Compiles each pass's shader. This needs a GPU context, and raises if the driver rejects a shader."""

    def __init__(self) -> None:
        self.project = _compile_shader(
            PROJECT_VERTEX,
            PROJECT_FRAGMENT.replace("SH_TERMS", _generate_sh_terms()),
            {"object_to_clip": "MAT4", "eye": "VEC4", "viewport_size": "VEC2"}
            | dict.fromkeys(("first_row", "row_count", "target_row_count", "sh_count"), "INT"),
            ("geometry", "sh"),
            outputs=("out_center", "out_shape", "out_color"),
        )
        self.copy_depth = _compile_shader(FULL_SCREEN_VERTEX, COPY_DEPTH_FRAGMENT, {}, ("scene_depth",))
        self.erase_depth = _compile_shader(
            ERASE_DEPTH_VERTEX,
            ERASE_DEPTH_FRAGMENT,
            {"object_to_clip": "MAT4", "radius_ndc": "VEC2", "depth_offset": "FLOAT"},
            ("points", "scene_depth"),
            varyings={"depth_range": ("flat", "VEC2")},
        )
        self.blend = _compile_shader(
            BLEND_VERTEX,
            BLEND_FRAGMENT,
            {"viewport_size": "VEC2"},
            ("order", "centers", "shapes", "colors"),
            varyings={"splat_color": ("flat", "VEC4"), "offset_sigmas": ("smooth", "VEC2")},
        )
        self.composite = _compile_shader(FULL_SCREEN_VERTEX, COMPOSITE_FRAGMENT, {"opacity": "FLOAT"}, ("image",))


def _generate_sh_terms() -> str:
    x, y, z = (Expression(f"direction.{axis}") for axis in "xyz")
    basis = [str(SH_DC), *(term.source for term in evaluate_sh_basis(x, y, z, 3))]
    return "\n".join(
        f"if (sh_count > {index}) {{ color += {term} * texelFetch(sh, texel + {index} * plane, 0).rgb; }}"
        for index, term in enumerate(basis)
    )


def _compile_shader(
    vertex_source: str,
    fragment_source: str,
    constants: Mapping[str, str],
    samplers: Sequence[str],
    *,
    varyings: Mapping[str, tuple[str, str]] | None = None,
    outputs: Sequence[str] = ("out_color",),
) -> gpu.types.GPUShader:
    """`constants` maps names to types, and `varyings` maps names to an interpolation and a type."""
    info = gpu.types.GPUShaderCreateInfo()
    for name, value in DEFINES.items():
        info.define(name, str(value))
    for name, type_name in constants.items():
        info.push_constant(type_name, name)
    for slot, name in enumerate(samplers):
        info.sampler(slot, "FLOAT_2D", name)
    info.vertex_in(0, "VEC2", "corner")
    if varyings:
        interface = gpu.types.GPUStageInterfaceInfo("snapsplat_interface")
        for name, (interpolation, type_name) in varyings.items():
            getattr(interface, interpolation)(type_name, name)
        info.vertex_out(interface)
    for slot, name in enumerate(outputs):
        info.fragment_out(slot, "VEC4", name)
    if "gl_FragDepth" in fragment_source:
        info.depth_write("ANY")
    info.vertex_source(vertex_source)
    info.fragment_source(fragment_source)
    return gpu.shader.create_from_info(info)
