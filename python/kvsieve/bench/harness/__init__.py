"""What every family's benchmark shares.

`planning` chooses a run's jobs from a `suite`'s cases, and `runner` has `measure` time each `contender` on a
`workbench`. The result is a `report`, which `tables` and `plot` show and `compare` sets beside another.
"""
