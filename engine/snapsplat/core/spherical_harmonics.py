"""The real spherical harmonics basis, in the order and with the signs of 3DGS files."""

from typing import Any

from snapsplat.core.splats import SH_DC


def evaluate_sh_basis(x: Any, y: Any, z: Any, degree: int) -> list[Any]:
    """Return the basis functions of degrees 1 to `degree` (at most 3) for a unit direction from camera to splat.

    Only arithmetic operators are used, so the components may be numbers, arrays, tensors or Blender node sockets.
    """
    terms: list[tuple[float, Any]] = [(3, -y), (3, z), (3, -x)] if degree > 0 else []
    if degree > 1:
        xx, yy, zz = x * x, y * y, z * z
        terms += [(15, x * y), (15, -y * z), (5 / 4, 3 * zz - 1), (15, -x * z), (15 / 4, xx - yy)]
    if degree > 2:
        terms += [
            (35 / 8, -y * (3 * xx - yy)),
            (105, x * y * z),
            (21 / 8, -y * (5 * zz - 1)),
            (7 / 4, z * (5 * zz - 3)),
            (21 / 8, -x * (5 * zz - 1)),
            (105 / 4, z * (xx - yy)),
            (35 / 8, -x * (xx - 3 * yy)),
        ]
    return [SH_DC * squared_factor**0.5 * polynomial for squared_factor, polynomial in terms]
