"""Builds the compiled modules. Everything else is declared in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

CHOSEN = any(flag.startswith("-O") for flag in os.environ.get("CFLAGS", "").split())

extensions = [
    Extension(
        ".".join(path.with_suffix("").parts),
        [str(path)],
        include_dirs=[str(path.parent)],
        extra_compile_args=[] if CHOSEN else ["-O2", "-g0"],
    )
    for path in sorted(Path("allocator").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "cdivision": True, "auto_pickle": False},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
