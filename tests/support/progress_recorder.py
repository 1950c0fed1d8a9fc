"""A `Progress` that records warnings."""

from snapsplat.core.progress import Progress


class ProgressRecorder(Progress):
    """`text` holds the message of each `note` call, one per line."""

    def __init__(self):
        self.text = ""

    def note(self, message):
        self.text += message + "\n"
