"""Unattended reconstruction of many shots.

`tasks` expands the shots of a batch file into independent tasks. `runner` skips those that `cache` finds up to date,
and passes the rest to `execution`, in local processes (`local`) or on a dask cluster (`cluster`). `report` writes the
results as JSON and HTML.
"""
