"""Set up the environments if need be, then run the tests: the engine's, and the extension's in each Blender."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import environments

SUITES = ("engine", *environments.BLENDER_VERSIONS)


def command(suite: str) -> list[str | Path]:
    engine = environments.ensure_engine_environment(dev=True)  # Blender's tests start the real engine too
    if suite == "engine":
        return [engine, "-m", "pytest", "tests/engine"]
    return [environments.ensure_blender_environment(suite), "-m", "pytest", "tests/blender"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.", allow_abbrev=False)
    parser.add_argument("--only", choices=SUITES, action="append", help="run this suite; may be repeated")
    options, pytest_options = parser.parse_known_args()
    commands = {suite: command(suite) + pytest_options for suite in options.only or SUITES}

    # The suites mostly use one core each, so they run side by side, with OpenMP's idle threads asleep. The first one
    # prints as it goes, and the others afterwards.
    variables = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
    with ExitStack() as stack:
        runs: dict[str, tuple[subprocess.Popen[bytes], IO[bytes] | None]] = {}
        for suite, words in commands.items():
            log: IO[bytes] | None = stack.enter_context(tempfile.TemporaryFile()) if runs else None
            process = subprocess.Popen(words, cwd=environments.ROOT, env=variables, stdout=log, stderr=log)
            runs[suite] = stack.enter_context(process), log
        for suite, (process, log) in runs.items():
            print(f"\nSuite: {suite}", flush=True)
            process.wait()
            if log:
                log.seek(0)
                sys.stdout.buffer.write(log.read())
    if failed := [suite for suite, (process, _) in runs.items() if process.returncode]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
