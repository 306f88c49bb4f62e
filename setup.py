"""Builds the compiled modules. Everything else is declared in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

CHOSEN = any(flag.startswith("-O") for flag in os.environ.get("CFLAGS", "").split())

# The largest sources come first, so that no core is left alone with one at the end.
SOURCES = sorted(Path("allocator").rglob("*.pyx"), key=lambda path: (-path.stat().st_size, path))

# A hit passes through a dozen small functions, which the compiler would not all inline.
INLINED = [("CYTHON_INLINE", "inline __attribute__((always_inline))")]

extensions = [
    Extension(
        ".".join(path.with_suffix("").parts),
        [str(path)],
        include_dirs=[str(path.parent)],
        define_macros=INLINED if path.parent.name == "heap" and not CHOSEN else [],
        extra_compile_args=[] if CHOSEN else ["-O2", "-g0", "-fno-plt"],
    )
    for path in SOURCES
]

if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        ext_modules=cythonize(
            extensions,
            build_dir="build/cython",
            compiler_directives={"language_level": 3, "cdivision": True, "auto_pickle": False},
            nthreads=min(os.cpu_count() or 1, len(extensions)),
        ),
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
