"""Build node trees from Python expressions, and manage the modifiers that use them.

Every display effect is a standard Geometry Nodes modifier, so a .blend renders without the add-on.
"""

from collections.abc import Callable
from typing import Any

import bpy

ROLE_KEY = "snapsplat_role"  # a custom property that identifies a data-block even if it is renamed
FORMAT_KEY = "snapsplat_format"
FORMAT_VERSION = 1  # increment when a tree changes; trees in older files are not modified
COLUMN_SPACING, ROW_SPACING = 200, 220  # spacing of nodes in the editor


class Socket:
    """A node output whose arithmetic operators add math nodes. Vectors are processed per component."""

    def __init__(self, graph: "Graph", output: bpy.types.NodeSocket) -> None:
        self.graph, self.output = graph, output

    def __add__(self, other: Any) -> "Socket":
        return self.graph.add_math("ADD", self, other)

    def __sub__(self, other: Any) -> "Socket":
        return self.graph.add_math("SUBTRACT", self, other)

    def __mul__(self, other: Any) -> "Socket":
        return self.graph.add_math("MULTIPLY", self, other)

    def __truediv__(self, other: Any) -> "Socket":
        return self.graph.add_math("DIVIDE", self, other)

    def __pow__(self, other: Any) -> "Socket":
        return self.graph.add_math("POWER", self, other)

    def __lt__(self, other: Any) -> "Socket":
        return self.graph.add_math("LESS_THAN", self, other)

    def __gt__(self, other: Any) -> "Socket":
        return self.graph.add_math("GREATER_THAN", self, other)

    def __neg__(self) -> "Socket":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__

    def __getitem__(self, name: str) -> "Socket":
        """Return the output `name` of the same node."""
        return Socket(self.graph, self.output.node.outputs[name])

    def separate_xyz(self) -> list["Socket"]:
        components = self.graph.add_node("ShaderNodeSeparateXYZ", self)
        return [components[axis] for axis in "XYZ"]

    def compute_max_abs(self) -> "Socket":
        """Return the largest absolute value among the x, y and z components."""
        x, y, z = self.graph.add_math("ABSOLUTE", self).separate_xyz()
        return self.graph.add_math("MAXIMUM", x, self.graph.add_math("MAXIMUM", y, z))


class Graph:
    """Adds nodes and links to `tree`."""

    def __init__(self, tree: bpy.types.NodeTree) -> None:
        self.tree = tree

    def add_node(self, type_name: str, *values: Any, **keywords: Any) -> Socket:
        """Add a node, and return its first output.

        `values` set the inputs in order. A capitalized keyword sets an input, and a lowercase one a node property.
        """
        node = self.tree.nodes.new(type_name)
        for name, value in keywords.items():
            if name.islower():
                setattr(node, name, value)
        inputs = [socket for socket in node.inputs if socket.enabled]
        by_name = {socket.name.replace(" ", "_"): socket for socket in inputs}
        pairs = [
            *zip(inputs, values, strict=False),
            *((by_name[key], keywords[key]) for key in keywords if not key.islower()),
        ]
        for socket, value in pairs:
            self._connect_input(socket, value)
        return Socket(self, next((socket for socket in node.outputs if socket.enabled), None))

    def add_math(self, operation: str, *values: Any) -> Socket:
        is_vector = any(isinstance(value, Socket) and value.output.type in {"VECTOR", "RGBA"} for value in values)
        return self.add_node("ShaderNodeVectorMath" if is_vector else "ShaderNodeMath", *values, operation=operation)

    def add_input(self, name: str, type_name: str, **properties: Any) -> Socket:
        item = self.tree.interface.new_socket(name, in_out="INPUT", socket_type=f"NodeSocket{type_name}")
        for key, value in properties.items():
            setattr(item, key, value)
        return self.add_node("NodeGroupInput")[name]

    def read_attribute(self, name: str, type_name: str = "FLOAT_VECTOR") -> Socket:
        return self.add_node("GeometryNodeInputNamedAttribute", name, data_type=type_name)

    def store_attribute(self, geometry: Socket, name: str, value: Socket, type_name: str = "FLOAT_VECTOR") -> Socket:
        return self.add_node("GeometryNodeStoreNamedAttribute", geometry, Name=name, Value=value, data_type=type_name)

    def remove_attributes(self, geometry: Socket, pattern: str) -> Socket:
        return self.add_node("GeometryNodeRemoveAttribute", geometry, "Wildcard", pattern)

    def delete_points(self, geometry: Socket, selection: Socket) -> Socket:
        return self.add_node("GeometryNodeDeleteGeometry", geometry, selection)

    def add_switch(self, condition: Socket, if_false: Any, if_true: Any, type_name: str = "FLOAT") -> Socket:
        return self.add_node("GeometryNodeSwitch", condition, if_false, if_true, input_type=type_name)

    def has_object(self, obj: Socket) -> Socket:
        """Return whether the object socket `obj` is set."""
        instance = self.add_node("GeometryNodeObjectInfo", obj, As_Instance=True)["Geometry"]
        return self.add_node("GeometryNodeAttributeDomainSize", instance, component="INSTANCES") > 0

    def get_alpha(self, color: Socket) -> Socket:
        return self.add_node("FunctionNodeSeparateColor", color)["Alpha"]

    def combine_rgba(self, rgb: Socket, alpha: Socket) -> Socket:
        return self.add_node("FunctionNodeCombineColor", *rgb.separate_xyz(), alpha)

    def arrange_nodes(self) -> None:
        """Position each node to the right of its inputs, so that the tree is readable in the editor."""
        depths = dict.fromkeys(self.tree.nodes, 0)
        for link in self.tree.links:  # links were created in topological order
            depths[link.to_node] = max(depths[link.to_node], depths[link.from_node] + 1)
        placed_depths: list[int] = []
        for node, depth in depths.items():
            node.location = COLUMN_SPACING * depth, -ROW_SPACING * placed_depths.count(depth)
            placed_depths.append(depth)

    def _connect_input(self, socket: bpy.types.NodeSocket, value: Any) -> None:
        if isinstance(value, list):  # a multi-input socket
            for item in value:
                self._connect_input(socket, item)
        elif isinstance(value, Socket):
            self.tree.links.new(value.output, socket)
        else:
            socket.default_value = (value,) * 3 if socket.type == "VECTOR" and not isinstance(value, tuple) else value


def find_data_block(data_blocks: Any, role: str) -> Any:
    """Return the local data-block with this `role` and the current FORMAT_VERSION, or None."""
    current = (
        block for block in data_blocks if block.get(ROLE_KEY) == role and block.get(FORMAT_KEY) == FORMAT_VERSION
    )
    return next((block for block in current if not block.library), None)


def ensure_node_group(role: str, build: Callable[[Graph, Socket], Socket]) -> bpy.types.NodeTree:
    """Return the node group for `role`. If it is absent, `build` maps its input geometry to its output."""
    if tree := find_data_block(bpy.data.node_groups, role):
        return tree
    tree = bpy.data.node_groups.new(f"SnapSplat {role}", "GeometryNodeTree")
    tree.interface.new_socket("Geometry", in_out="OUTPUT", socket_type="NodeSocketGeometry")
    graph = Graph(tree)
    graph.add_node("NodeGroupOutput", build(graph, graph.add_input("Geometry", "Geometry")))
    graph.arrange_nodes()
    tree[ROLE_KEY], tree[FORMAT_KEY] = role, FORMAT_VERSION
    return tree


def get_modifiers(obj: bpy.types.Object, role: str) -> list[bpy.types.Modifier]:
    """Return the Geometry Nodes modifiers whose node group's role starts with `role`."""
    node_modifiers = (modifier for modifier in obj.modifiers if modifier.type == "NODES" and modifier.node_group)
    return [modifier for modifier in node_modifiers if modifier.node_group.get(ROLE_KEY, "").startswith(role)]


def add_modifier(obj: bpy.types.Object, name: str, tree: bpy.types.NodeTree) -> bpy.types.Modifier:
    modifier = obj.modifiers.new(name, "NODES")
    modifier.node_group = tree
    modifier.show_group_selector = False
    return modifier


def remove_modifiers(obj: bpy.types.Object, role: str) -> None:
    for modifier in get_modifiers(obj, role):
        obj.modifiers.remove(modifier)


def get_modifier_input(modifier: bpy.types.Modifier, name: str) -> Any:
    """Return the struct of the modifier's input `name`, whose `value` can be read, drawn or driven."""
    return getattr(modifier.properties.inputs, modifier.node_group.interface.items_tree[name].identifier)


def set_modifier_input(modifier: bpy.types.Modifier, name: str, value: Any) -> None:
    get_modifier_input(modifier, name).value = value
    modifier.id_data.update_tag()
