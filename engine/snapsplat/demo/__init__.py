"""The bundled sample capture: a synthetic courtyard, rendered by scripts/sample_scene."""

from pathlib import Path

SAMPLE = Path(__file__).parent / "sample"
