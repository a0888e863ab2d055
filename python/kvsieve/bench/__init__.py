"""The benchmark behind `kvsieve bench` and `kvsieve demo`.

`suites` lists the cases, `inputs` and `patterns` build their tensors, `contenders` and `peers` make the calls,
`measure` times them and `check` judges their results. `runner` ties these into a `report`, which `tables` and `plot`
show. `selection` has the inputs, calls and checks of the cases whose scores are given, `attention` those of
dense attention, and `sparse` those of sparse attention and of the whole step.
"""
