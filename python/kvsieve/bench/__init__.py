"""The benchmark behind `kvsieve bench` and `kvsieve demo`.

`harness` runs it, and `pages` writes the committed results into the docs. Each family of calls has a folder, in which
`suites` lists the cases, `inputs` builds their tensors, `contenders` makes the calls and `check` judges their results.
The modules `suites` and `contenders` at this level collect those of all families, and `overhead` has
the suites that span several.
"""
