"""Import this first to apply `tune_process` to a benchmark's process, but not to its child processes."""

import os
from unittest.mock import patch

from snapsplat import tune_process

with patch.dict(os.environ):
    tune_process()
    import torch  # noqa: F401  # OpenMP reads the environment as it loads
