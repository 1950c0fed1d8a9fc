"""With this directory on PYTHONPATH, a process fails just before it renames a temporary file to an output.

A marker file in the directory $FAULTS selects the fault for the output NAME: NAME.die-once, NAME.die or NAME.hang.
A hanging process creates NAME.hung, and continues when NAME.hang is deleted.
"""

import os
import signal
import sys
import time
from pathlib import Path


def inject_fault(event, arguments):
    if event != "os.rename":
        return
    output_name = Path(os.fsdecode(arguments[1])).name
    die_once_marker, die_marker, hang_marker, hung_marker = (
        Path(os.environ["FAULTS"], f"{output_name}.{suffix}") for suffix in ("die-once", "die", "hang", "hung")
    )
    if die_once_marker.exists() or die_marker.exists():
        die_once_marker.unlink(missing_ok=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if hang_marker.exists():
        hung_marker.touch()
    while hang_marker.exists():
        time.sleep(0.05)


sys.addaudithook(inject_fault)
