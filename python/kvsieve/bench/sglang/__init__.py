"""`kvsieve bench sglang`: a real SGLang on a few random layers, with and without the plug-in.

The command's process turns `setups` into jobs, writes their `models`, runs them through the `launcher` and words their
`results`. Each job is a `worker` process, which reaches its engine through one of the `clients` and does the `timing`
and the `repeats`. The `probe` runs inside the engine's scheduler, where it compares `layers` with the help of `judge`.
"""
