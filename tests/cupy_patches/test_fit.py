"""The patches against the libraries that are installed. `make fit` tries other versions."""

import importlib.util

import pytest

from tests.rigs import run_python


def test_every_patch_fits_cupy(cp):
    try:
        cp.cuda.cublas, cp.cuda.cusolver, cp.cuda.cusparse, cp.cuda.curand, cp.cuda.cufft  # noqa: B018
    except ImportError:
        pytest.skip("needs CUDA's libraries, which `make fit` installs")
    assert "every patch fits" in run_python("from tests import cupy_fit; cupy_fit.main()")


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_every_patch_fits_pytorch():
    source = "from tests import torch_fit; torch_fit.torch.version.cuda and torch_fit.main()"
    if not (output := run_python(source)):
        pytest.skip("needs a CUDA build of PyTorch")
    assert "every patch fits" in output
