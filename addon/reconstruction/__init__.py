"""Keep each reconstruction's points up to date with its settings."""

REGISTERED_MODULES = ("controller", "draft_warning", "migration", "retained_results", "undo")
