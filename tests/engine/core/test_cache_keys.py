import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from snapsplat.core.cameras import Camera
from snapsplat.core.system.file_signature import get_file_signature
from snapsplat.core.views import Distortion, View, serialize_view


def create_view(fx=50.0, x=0.1):
    pose = np.eye(4)
    pose[0, 3] = x
    return View("a", Camera(64, 48, fx, 50.0, 32.0, 24.0, pose), Path("a.png"))


def test_serialized_view_changes_with_every_field():
    view = create_view()
    changes = {
        "name": "b",
        "photo": Path("b.png"),
        "lens": Distortion("opencv", (0.1, 0, 0, 0)),
        "mask": Path("mask.png"),
        "frame": 0,
        "upright": True,
    }
    variants = [replace(view, **{name: value}) for name, value in changes.items()]
    variants += [create_view(fx=50.000001), create_view(x=float(np.nextafter(0.1, 1)))]
    assert serialize_view(view) == serialize_view(create_view())
    assert len({serialize_view(each) for each in [view, *variants]}) == 1 + len(variants)


@pytest.mark.skipif(os.name == "nt", reason="on Windows, ctime is the creation time")
def test_signature_changes_when_content_is_replaced_with_same_size_and_mtime(tmp_path):
    path = tmp_path / "a.png"
    path.write_text("old")
    status, signature = path.stat(), get_file_signature(path)
    assert get_file_signature(path) == signature
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        path.write_text("new")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_file_signature(path) != signature
