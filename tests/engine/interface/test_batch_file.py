"""Parsing and extending batch files."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snapsplat.core.errors import InputError
from snapsplat.core.postprocess_options import Filters
from snapsplat.core.settings import Settings
from snapsplat.interface.batch_file import append_shot, parse_shots, read_shots

MINIMAL_BATCH = '[[shot]]\nname = "fountain"\ninput = "captures/fountain"\noutput = "out/fountain.ply"\n'


def write_and_read_shots(directory, text):
    (directory / "shots.toml").write_bytes(text.encode())
    return read_shots(directory / "shots.toml")


@pytest.mark.parametrize(
    "text",
    [
        MINIMAL_BATCH,
        "\ufeff" + MINIMAL_BATCH.replace("\n", "\r\n"),
        MINIMAL_BATCH.replace('"', "'").replace("/", "\\"),
    ],
    ids=["plain", "bom_and_crlf", "backslashes"],
)
def test_minimal_file_has_default_settings(tmp_path, text):
    (shot,) = write_and_read_shots(tmp_path, text)
    assert (shot.name, shot.input, shot.outputs) == ("fountain", "captures/fountain", ("out/fountain.ply",))
    assert shot.settings == Settings()


def test_defaults_that_version_0_1_wrote_are_automatic_unless_a_quality_is_given(tmp_path):
    text = f"{MINIMAL_BATCH}refine = 100\nsh_degree = 1\n"
    assert write_and_read_shots(tmp_path, text)[0].settings == Settings()
    explicit_settings = write_and_read_shots(tmp_path, f'{text}quality = "standard"')[0].settings
    assert explicit_settings == Settings(refine=100, sh_degree=1)


def test_a_shot_turns_off_the_filters_and_the_mesh_of_the_defaults(tmp_path):
    defaults = '[defaults]\nisolate_subject = true\nkeep_ground = true\ncrop = true\nmesh = "a.glb"\nmax_faces = 500\n'
    text = f"{defaults}{MINIMAL_BATCH * 2}isolate_subject = false\ncrop = false\nmesh = false"
    first, second = write_and_read_shots(tmp_path, text)
    assert first.filters == Filters(isolate_subject=True, keep_ground=True, crop=True)
    assert (first.outputs, first.max_faces) == (("out/fountain.ply", "a.glb"), 500)
    assert (second.filters, second.outputs, second.max_faces) == (Filters(), ("out/fountain.ply",), None)


def test_shot_overrides_defaults(tmp_path):
    text = f'[defaults]\nrefine = 3\nsubpixel = 4\naxes = "y-up"\n{MINIMAL_BATCH}subpixel = 1\nviews = "1-2"'
    (shot,) = write_and_read_shots(tmp_path, text)
    assert (shot.settings, shot.axes, shot.views) == (Settings(refine=3, subpixel=1), "y-up", (1, 2))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (MINIMAL_BATCH + "sparsty = 0.1", r"shot 1 \(fountain\): unknown key 'sparsty'; did you mean 'sparsity'"),
        (MINIMAL_BATCH + "max-splats = 5", "did you mean 'max_splats'"),
        ("[defaults]\nrefine = -1\n" + MINIMAL_BATCH, r"\[defaults\]: refine must"),
        ("[default]\n" + MINIMAL_BATCH, "did you mean 'defaults'"),
        ("refine = 1\n" + MINIMAL_BATCH, "'refine' belongs under"),
        (MINIMAL_BATCH.replace("[[shot]]", "[shot]"), "double brackets"),
        (MINIMAL_BATCH + "sparsity = 0,1", "line 5"),
        (MINIMAL_BATCH + "refine =\xa01", r"line 5.*'\\xa0' there"),
        (MINIMAL_BATCH + "axes = \u201cy-up\u201d", "'\u201c' there, so retype"),
        (MINIMAL_BATCH + "refine =\r\n", r"line 5, column 9\)$"),
        (MINIMAL_BATCH + 'subpixel = "2"', "subpixel must"),
        (MINIMAL_BATCH + "remove-floaters = true", "did you mean 'remove_floaters'"),
        (MINIMAL_BATCH + 'remove_floaters = "false"', "remove_floaters must be true or false"),
        (MINIMAL_BATCH + "keep_ground = true", "only with isolate_subject"),
        (MINIMAL_BATCH + "crop = [0, 0, 0, 1, 1]", "crop must"),
        (MINIMAL_BATCH + "crop = [0, 0, 0, 1, 1, nan]", "crop must"),
        (MINIMAL_BATCH + "max_size = 0", "max_size must"),
        (MINIMAL_BATCH + 'mesh = "a.obj"', "mesh must be a path that ends with .glb"),
        (MINIMAL_BATCH + 'mesh = "{shot}.glb"', "mesh has {shot}"),
        (MINIMAL_BATCH + 'mesh = "a.glb"\nmax_faces = 5', "max_faces must"),
        (MINIMAL_BATCH + "max_faces = 500", "only with a mesh"),
        (MINIMAL_BATCH + "frames = [1, 5]", "frames must"),
        (MINIMAL_BATCH + "views = [true]", "views must"),
        (MINIMAL_BATCH + 'axes = "up"', "axes must"),
        (MINIMAL_BATCH.replace("captures/", "captures\\"), "single quotes"),
        (MINIMAL_BATCH.replace("out/", "C:\\Users\\"), "single quotes"),
        (MINIMAL_BATCH.replace("out/", "{frame}"), "####"),
        ('[[shot]]\ninput = "a"', "'output' is missing"),
        ("version = 2\nnew_key = 1\n" + MINIMAL_BATCH, "newer"),
        ("", r"no \[\[shot\]\]"),
    ],
    ids=range(30),
)
def test_error_names_file_and_cause(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=rf"shots\.toml: .*{expected_message}"):
        write_and_read_shots(tmp_path, text)


def test_invalid_setting_keeps_parameter_name(tmp_path):
    with pytest.raises(InputError) as error_info:
        write_and_read_shots(tmp_path, MINIMAL_BATCH + "max_splats = 0")
    assert error_info.value.parameter == "max_splats"


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.text(st.characters(min_codepoint=32, exclude_categories=["Cs"]), min_size=1).filter(str.strip))
def test_appended_shot_round_trips(name):
    original_text = "# a comment\n" + MINIMAL_BATCH
    text = append_shot(original_text, {"name": name + '"\x7f', "input": "a", "output": "a.ply", "sparsity": 1e-5})
    assert text.startswith(original_text)
    appended_shot = parse_shots(text, None)[1]
    assert (appended_shot.name, appended_shot.settings.sparsity) == (name + '"\x7f', 1e-5)
