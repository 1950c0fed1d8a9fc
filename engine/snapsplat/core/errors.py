"""The exceptions that end a job without indicating a bug."""


class InputError(Exception):
    """Invalid input. The message is one line: the file, the cause and, where there is one, the fix.

    `parameter` names the setting that is at fault, if any, so that a user interface can show its own label for it.
    """

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class Cancelled(Exception):
    """Raised by a `Progress` method to cancel the job that called it."""


class Stopped(Cancelled):
    """Raised by `Progress.step` to end a dense optimization with its result so far. Any other stage is canceled."""


def validate_fields(options: object, rules: dict[str, tuple[bool, str]]) -> None:
    """Raise InputError for the first invalid field of `options`. `rules` maps a name to (is_valid, expected)."""
    for name, (is_valid, expected) in rules.items():
        if not is_valid:
            raise InputError(f"{name} must be {expected}, not {getattr(options, name)!r}", parameter=name)
