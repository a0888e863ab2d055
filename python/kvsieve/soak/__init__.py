"""The soak test behind `kvsieve soak`.

`calls` has a recipe for each call, which draws a `trial` with `dice`. A `case` checks a few trials of one shape, and
keeps each as an `image` of its memory before and after the call. A `lane` repeats cases on one stream, beside the
`holder`. `workers` runs them under a watchdog, `memory` looks for growth, `runner` ties these into rounds, and
`summary` counts and shows what ran.
"""
