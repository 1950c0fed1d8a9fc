"""Set up the engine if need be, then run the `snapsplat` command: python scripts/run.py demo"""

import os
import subprocess
import sys

import environments

if __name__ == "__main__":
    # Without -P, a clone named snapsplat in the working folder would be imported in the engine's place.
    command = [str(environments.ensure_engine_environment()), "-P", "-m", "snapsplat", *sys.argv[1:]]
    if os.name == "nt":  # its exec returns to the prompt before the command has ended
        sys.exit(subprocess.run(command).returncode)
    os.execv(command[0], command)
