"""Start, call and install the engine process."""

REGISTERED_MODULES = ("jobs", "install_job")
