"""Operators that prepare a capture for other objects: a proxy mesh, and light from the capture."""

import bpy
from bpy.props import EnumProperty, FloatVectorProperty, IntProperty

from snapsplat.core import postprocess_options as limits
from snapsplat.core.errors import InputError

from ..addon.common.scheduler import Steps
from ..addon.postprocess import lighting, proxy_mesh
from ..addon.splats import crop
from .splat_editing import SplatOperator


def _create_face_budget_property() -> object:
    return IntProperty(
        name="Faces",
        description="The maximum number of triangles in a proxy mesh",
        default=limits.DEFAULT_FACE_COUNT,
        min=limits.MIN_FACE_COUNT,
        step=10_000,
    )


class SNAPSPLAT_OT_make_proxy_mesh(SplatOperator, bpy.types.Operator):
    """Add a mesh that follows the surfaces of the visible splats"""

    bl_idname = "snapsplat.make_proxy_mesh"
    bl_label = "Make Proxy Mesh"
    bl_options: set[str] = set()  # the job's result pushes the undo step

    role: EnumProperty(name="Role", items=[(role, *texts) for role, texts in proxy_mesh.ROLES.items()])
    max_faces: _create_face_budget_property()

    @classmethod
    def description(cls, context: bpy.types.Context, properties: bpy.types.OperatorProperties) -> str:
        return f"{cls.__doc__}.\n{proxy_mesh.ROLES[properties.role][1]}"

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        from ..addon.import_export import splat_export

        if not (clouds := splat_export.get_export_objects(context)):
            raise InputError("Select the splats to mesh")
        bake = splat_export.bake_foreground(clouds)
        return proxy_mesh.request_proxy_mesh(context.scene, clouds, bake, self.role, self.max_faces)


class SNAPSPLAT_OT_light_from_capture(SplatOperator, bpy.types.Operator):
    """Render the splats around the 3D cursor, and make that the world, so that other objects get the capture's light"""

    bl_idname = "snapsplat.light_from_capture"
    bl_label = "Light from Capture"
    bl_options: set[str] = set()  # the job's result pushes the undo step

    position: FloatVectorProperty(
        name="Position", description="By default, the 3D cursor", subtype="TRANSLATION", options={"SKIP_SAVE"}
    )
    width: IntProperty(
        name="Width",
        description="The width of the environment image",
        default=limits.DEFAULT_ENVIRONMENT_WIDTH,
        min=limits.MIN_ENVIRONMENT_WIDTH,
        max=limits.MAX_ENVIRONMENT_WIDTH,
        subtype="PIXEL",
    )

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        position = self.position if self.properties.is_property_set("position") else context.scene.cursor.location
        cloud = crop.find_cloud_object(context.object)
        return lighting.request_environment(context.scene, cloud, tuple(position), self.width)


classes = (SNAPSPLAT_OT_make_proxy_mesh, SNAPSPLAT_OT_light_from_capture)


def register() -> None:
    bpy.types.WindowManager.snapsplat_max_faces = _create_face_budget_property()


def unregister() -> None:
    del bpy.types.WindowManager.snapsplat_max_faces
