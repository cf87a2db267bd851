"""Numba loops for the built-in stationary kernels.

They take C-ordered float64 arrays of points already divided by their lengthscales, work with a
unit kernel variance, release the GIL and check no bounds: `tiles.compiled` is their only caller.

The last len(caps) columns are categories. Their squared differences are capped, so that any two
different codes are equally far apart.

Numba notices an edit to a loop's own file only. After editing `linalg.simd` or `profiles`,
run `make clean-cache`.
"""
