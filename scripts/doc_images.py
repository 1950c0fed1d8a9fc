"""Make the images of Blender in docs/images, from the bundled sample.

    .venv/bpy-5.3/bin/python scripts/doc_images.py composite
    .venv/bpy-5.3/bin/python scripts/doc_images.py panel RUN/08-refined.png
    .venv/bpy-5.3/bin/python scripts/doc_images.py install RUN/01-installed-zip.png

RUN is the directory of tests/gui/first_run.py, which for `install` must have run without SNAPSPLAT_PYTHON.
"""

import argparse
import math
import runpy
from pathlib import Path
from typing import Any

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
IMAGE_DIRECTORY = REPOSITORY_ROOT / "docs/images"
JPEG_QUALITY = 78
SCREENSHOT_CROPS = {  # file name, and the left, top, right and bottom in pixels
    "panel": ("blender-panel.jpg", (0, 84, 1148, 800)),
    "install": ("install.png", (866, 84, 1118, 332)),
}
COMPOSITE_WIDTH_PX, COMPOSITE_SAMPLE_COUNT = 720, 16
MONKEY_LOCATION, MONKEY_SIZE, MONKEY_ROTATION_DEGREES = (0.05, -1.4), 0.66, (-35, 0, 5)
SUN_ROTATION_DEGREES = 45, 0, 65  # like the sun in the sample


def crop_screenshot(path: Path, name: str, box: tuple[int, int, int, int]) -> None:
    import bpy  # noqa: F401  # provides imbuf
    import imbuf

    image, (left, top, right, bottom) = imbuf.load(str(path)), box
    height = image.size[1]
    image.crop((left, height - bottom), (right - 1, height - top - 1))
    if name.endswith(".jpg"):
        image.file_type, image.quality = "JPEG", JPEG_QUALITY
    imbuf.write(image, filepath=str(IMAGE_DIRECTORY / name))


def reconstruct_sample() -> None:
    import bpy

    bpy.ops.snapsplat.load_sample()
    bpy.ops.snapsplat.reconstruct()


def add_monkey(proxy: Any) -> Any:
    """Add Blender's monkey, with its lowest vertex on `proxy`."""
    import bpy
    from mathutils import Vector

    to_proxy = proxy.matrix_world.inverted()
    is_hit, position, *_ = proxy.ray_cast(to_proxy @ Vector((*MONKEY_LOCATION, 1)), -to_proxy.col[2].xyz)
    assert is_hit, f"the proxy mesh has no ground at {MONKEY_LOCATION}"
    bpy.ops.mesh.primitive_monkey_add(size=MONKEY_SIZE, rotation=list(map(math.radians, MONKEY_ROTATION_DEGREES)))
    monkey, material = bpy.context.object, bpy.data.materials.new("Porcelain")
    monkey.modifiers.new("Subdivision", "SUBSURF").levels = 2
    vertices = monkey.evaluated_get(bpy.context.evaluated_depsgraph_get()).data.vertices
    lowest_z = min((monkey.matrix_world @ vertex.co).z for vertex in vertices)
    monkey.location = proxy.matrix_world @ position - Vector((0, 0, lowest_z))
    inputs = material.node_tree.nodes["Principled BSDF"].inputs
    inputs["Base Color"].default_value, inputs["Roughness"].default_value = (0.6, 0.6, 0.62, 1), 0.2
    monkey.data.materials.append(material)
    monkey.data.shade_smooth()
    return monkey


def render_composite() -> None:
    """Follow the steps of docs/compositing.md on the active cloud."""
    import bpy

    scene, cloud = bpy.context.scene, bpy.context.object
    bpy.ops.snapsplat.make_proxy_mesh(role="SHADOW_CATCHER")
    bpy.context.view_layer.update()
    monkey = add_monkey(next(obj for obj in scene.objects if obj.is_shadow_catcher))
    bpy.context.view_layer.objects.active = cloud
    bpy.ops.snapsplat.light_from_capture(position=monkey.location)
    bpy.ops.object.light_add(type="SUN", rotation=list(map(math.radians, SUN_ROTATION_DEGREES)))
    bpy.context.object.data.energy, bpy.context.object.data.angle = 4, math.radians(6)

    render = scene.render
    render.resolution_y = round(COMPOSITE_WIDTH_PX * render.resolution_y / render.resolution_x)
    render.resolution_x, render.resolution_percentage = COMPOSITE_WIDTH_PX, 100
    scene.cycles.samples = COMPOSITE_SAMPLE_COUNT
    scene.view_layers["Splat Plate"].cycles.use_denoising = False  # would blur the splats
    render.image_settings.file_format, render.image_settings.quality = "JPEG", JPEG_QUALITY
    render.filepath = str(IMAGE_DIRECTORY / "composite.jpg")
    bpy.ops.render.render(write_still=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", choices=["composite", *SCREENSHOT_CROPS])
    parser.add_argument("screenshot", nargs="?", type=Path)
    arguments = parser.parse_args()
    if arguments.image == "composite":
        runpy.run_path(str(REPOSITORY_ROOT / "tests/blender/conftest.py"))  # builds and installs the extension
        reconstruct_sample()
        render_composite()
    elif arguments.screenshot:
        crop_screenshot(arguments.screenshot, *SCREENSHOT_CROPS[arguments.image])
    else:
        parser.error(f"{arguments.image} needs the path of a screenshot")


if __name__ == "__main__":
    main()
