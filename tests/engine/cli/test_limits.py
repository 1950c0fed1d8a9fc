"""Inputs beyond a limit are refused at once, and an ASCII locale handles any file name."""

import sys

import pytest

import synthetic
from commands import run_cli
from snapsplat.cli.entry_point import run_command


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        (" = " + "[" * 5000 + "]" * 5000, "limit of 16 levels"),
        (" = " + "{a = " * 5000 + "1" + "}" * 5000, "limit of 16 levels"),
        (".a" * 500 + " = 1", "limit of 16 levels"),
        (" = " + "9" * 5000, "digits"),
    ],
    ids=["arrays", "tables", "dotted", "integer"],
)
def test_oversized_toml_value_is_refused(tmp_path, capsys, value, expected_message):
    (tmp_path / "shots.toml").write_text(f"[[shot]]\ninput = 'in'\noutput = 'a.ply'\nviews{value}")
    assert run_command(["batch", str(tmp_path / "shots.toml")]) == 2
    assert expected_message in capsys.readouterr().err


def test_path_length_above_the_limit_is_refused_before_the_input_is_read(tmp_path, capsys):
    assert run_command(["views", str(tmp_path), "-o", str(tmp_path / "out"), "--length", "999999999"]) == 2
    assert "length=999999999 is invalid: it must be from 2 to 100,000" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always use Unicode paths")
def test_non_ascii_names_work_in_an_ascii_locale(tmp_path, monkeypatch):
    synthetic.write_capture(tmp_path / "噴水", view_count=2, size=(96, 72))
    (tmp_path / "shots.toml").write_text("[[shot]]\ninput = '噴水'\noutput = 'Zoë/{name}.ply'", encoding="utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    result = run_cli("batch", tmp_path / "shots.toml", "--check")
    assert result.returncode == 0 and "Zoë/噴水.ply" in result.stdout, result.stderr
