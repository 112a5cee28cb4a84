"""Builds the C kernel. Without a compiler the install goes on, and NumPy does the work."""

from setuptools import Extension, setup

kernel = Extension(
    "tensordiff._metrics._kernel",
    sources=["src/tensordiff/_metrics/kernel.c"],
    depends=["src/tensordiff/_metrics/kernel_loop.h"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # A fused multiply-add would round the tolerance differently from NumPy.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
