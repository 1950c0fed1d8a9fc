"""`quality`, `holdout` and `background` in batch files, and in the cache records."""

import numpy as np
import pytest

import synthetic
from metrics import compute_psnr
from snapsplat import __version__, read_capture, read_splats, render
from snapsplat.batch.cache import CacheRecord
from snapsplat.batch.execution import get_cached_result, run_task
from snapsplat.batch.tasks import plan_tasks
from snapsplat.interface.batch_file import read_shots


def plan_task(directory, text):
    batch_path = directory / "shots.toml"
    batch_path.write_text(f'[[shot]]\ninput = "in"\noutput = "out.ply"\nweights = "none"\n{text}')
    return plan_tasks(batch_path, read_shots(batch_path))[0]


def test_holdout_scores_equal_those_of_renders_and_the_background_can_be_left_out(tmp_path):
    capture = read_capture(synthetic.write_capture(tmp_path / "in", 4, (64, 48)))
    task = plan_task(tmp_path, 'quality = "draft"\nholdout = 3')
    stats, splats = run_task(task, __version__).stats, read_splats(tmp_path / "out.ply")
    cameras = [capture.views[index].camera for index in (0, 3)]
    expected = np.mean([compute_psnr(render(splats, camera), synthetic.trace_scene(camera)[0]) for camera in cameras])
    assert stats.holdout_psnr == pytest.approx(expected, abs=0.1) and 0.5 < stats.holdout_ssim < 1
    assert (stats.view_count, splats.sh_degree) == (2, 0)
    assert get_cached_result(task).stats == stats

    task = plan_task(tmp_path, 'quality = "draft"\nholdout = 3\nbackground = false')
    assert get_cached_result(task) is None
    assert 0.5 * len(splats) < run_task(task, __version__).stats.splat_count < len(splats)


@pytest.mark.parametrize(("view_count", "is_equal"), [(11, True), (12, False)])
def test_default_settings_equal_100_steps_for_few_views_only(tmp_path, view_count, is_equal):
    views = read_capture(synthetic.write_capture(tmp_path / "in", view_count, (16, 12))).views
    old_defaults = "refine = 100\nsh_degree = 1"  # as Blender wrote them in version 0.1.0, without `quality`
    tasks = (plan_task(tmp_path, text) for text in ("", old_defaults, f'{old_defaults}\nquality = "standard"'))
    default, migrated, explicit = (CacheRecord(task).compute_fingerprint(views, []) for task in tasks)
    assert migrated == default
    assert (explicit == default) == is_equal
