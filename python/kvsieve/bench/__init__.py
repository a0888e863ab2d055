"""The benchmark behind `kvsieve bench` and `kvsieve demo`.

`suites` lists the cases, `inputs` and `patterns` build their tensors, `contenders` and `chain` make the calls,
`measure` times them and `check` judges their results. `planning` chooses a run's jobs, and `runner` measures them on a
`workbench` into a `report`, which `tables` and `plot` show and `compare` sets beside another. `pages` writes the
committed results into the docs.

The inputs, calls and checks at this level are the indexer's. Each other family has its own in a package: `selection`
for given scores, `attention`, `sparse` (with the whole step), `prepare`, `swap`, `distributed` and `model`.
"""
