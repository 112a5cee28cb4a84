"""Builds the C extensions. Without a compiler the install goes on, and Python does the work."""

from glob import glob

from setuptools import Extension, setup


def extension(name, source, depends=()):
    return Extension(
        name,
        sources=[source],
        depends=list(depends),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        # A fused multiply-add would round the tolerance differently from NumPy.
        extra_compile_args=["-O3", "-g0", "-ffp-contract=off"],
        py_limited_api=True,
        optional=True,
    )


kernel = extension(
    "tensordiff._kernel._kernel",
    "src/tensordiff/_kernel/c/module.c",
    sorted(glob("src/tensordiff/_kernel/c/*.h")),
)
moves = extension("tensordiff._tensor._moves", "src/tensordiff/_tensor/moves.c")
setup(ext_modules=[kernel, moves], options={"bdist_wheel": {"py_limited_api": "cp311"}})
