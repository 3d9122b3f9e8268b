"""Builds the C kernel where a compiler and libjpeg-turbo's headers exist. Without them the install goes on."""

from setuptools import Extension, setup

kernel = Extension(
    "anyrec.imaging._kernel",
    ["kernel/module.c", "kernel/decode.c", "kernel/resize.c"],
    depends=["kernel/kernel.h"],
    libraries=["jpeg", "m"],
    extra_compile_args=["-O3", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel])
