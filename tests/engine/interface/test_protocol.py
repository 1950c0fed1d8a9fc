"""Serialization of the messages between Blender and the engine."""

import dataclasses
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import synthetic
from snapsplat.core.background_image import BackgroundView
from snapsplat.core.settings import Settings
from snapsplat.core.splats import Splats
from snapsplat.core.views import Distortion, View
from snapsplat.interface import protocol
from snapsplat.interface.protocol import Codec, Request, Response, VersionError


def round_trip(message, directory):
    line = Codec(directory).encode(message)
    assert line.count(b"\n") == 1 and len(line) < 3000
    return Codec(directory).decode(line)


@pytest.mark.parametrize("splat_count", [0, 1, 500])
def test_splats_round_trip_and_leave_no_array_file(splat_count, tmp_path):
    values = np.random.default_rng(0).random((splat_count, 14), np.float32)
    splats = Splats(values[:, :3], values[:, 3:6], values[:, 6:10], values[:, 10], values[None, :, 11:])
    left_out = {"file": "a key that is also a tag"}
    response = Response(7, "done", protocol.ReconstructionResult(splats, 0.5, left_out, {}))
    result = round_trip(response, tmp_path).result
    for name in ("means", "scales", "rotations", "opacities", "sh"):
        np.testing.assert_array_equal(getattr(result.splats, name), getattr(splats, name), strict=True)
    assert result.left_out == left_out
    assert sys.platform == "win32" or not list(tmp_path.iterdir())


def test_views_settings_and_bytes_round_trip(tmp_path):
    view = View("a\n写真", synthetic.create_camera(3), Path("é/1.jpg"), Distortion("opencv", (0.1, 0, 0, 0)), frame=2)
    task = round_trip(Request(7, protocol.RefineRequest([BackgroundView(view)], Settings(refine=3))), tmp_path).task
    assert type(task) is protocol.RefineRequest and task.settings == Settings(refine=3)
    actual = task.views[0].view
    assert np.array_equal(actual.camera.pose, view.camera.pose)
    assert (actual.name, actual.photo, actual.lens) == (view.name, view.photo, view.lens)
    assert round_trip(protocol.ViewPreview(view, b"\0\xff"), tmp_path).preview_jpeg == b"\0\xff"


def test_wire_format_uses_tags_instead_of_class_names(tmp_path):
    assert json.loads(Codec(tmp_path).encode(Request(1, protocol.WarmUpRequest("cpu")))) == {
        "protocol": 3,
        "message": {"request": {"id": 1, "task": {"warm_up": {"device": "cpu"}}, "slot": None}},
    }


def test_every_protocol_dataclass_has_exactly_one_tag():
    tagged_types = list(protocol.WIRE_TYPES.values())
    assert len(set(tagged_types)) == len(tagged_types)
    assert set(filter(dataclasses.is_dataclass, vars(protocol).values())) == set(tagged_types)
    assert not {"tuple", "dict", "path", "bytes", "array", "file"} & protocol.WIRE_TYPES.keys()


def test_other_protocol_versions_and_untagged_types_are_rejected(tmp_path):
    with pytest.raises(VersionError, match="protocol 1, expected 3"):
        Codec(tmp_path).decode(b'{"protocol": 1, "message": {"Hello": {"release": "0.1.0"}}}')
    with pytest.raises(TypeError):
        Codec(tmp_path).encode(Response(1, "done", SimpleNamespace()))
