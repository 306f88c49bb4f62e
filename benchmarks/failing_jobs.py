"""Jobs on other people's packages that run out of memory, for `test_advice.py`.

    python -m benchmarks.failing_jobs NAME [EDIT ...]

Each job is as a user might first write it. An edit is a change to its source that a diagnosis may
ask for. A job ignores an edit that has no place in it, so wrong advice leaves it failing.
"""

import sys
from unittest.mock import Mock

import cupy as cp

EDITS = sys.argv[2:]


def batch_of(size):
    return size // 2 if "smaller batches" in EDITS else size


def to_keep(array):
    return array.get() if "move to the host" in EDITS else array


def noise(*shape, dtype="f"):
    return cp.random.random(shape, dtype="f").astype(dtype, copy=False)


def mri_slices():
    """SigPy reconstructs slice after slice, and the job keeps each one's coil images."""
    import sigpy.mri

    maps, kept = noise(8, 512, 512, dtype="F"), []
    for _ in range(40):
        samples = noise(8, 512, 512, dtype="F")
        solver = sigpy.mri.app.SenseRecon(samples, maps, device=0, max_iter=3, show_pbar=False)
        kept.append(to_keep(solver.run() * maps))


def mri_gridding():
    """SigPy weights a trajectory, which is a small set-up, and then grids batches of frames."""
    import sigpy.mri

    trajectory = cp.asarray(sigpy.mri.radial((256, 512, 2), (512, 512)), "f")
    for _ in range(20):
        weights = cp.linalg.norm(trajectory, axis=-1)
    for _ in range(3):
        frames = noise(batch_of(96), 256, 512, dtype="F") * weights
        sigpy.nufft_adjoint(frames, trajectory, (len(frames), 512, 512))


def deblur(shape, iterations, callback=None):
    import pylops

    kernel = cp.ones((5, 5), "f") / 25
    blur = pylops.signalprocessing.Convolve2D(shape, kernel, (2, 2), dtype="float32")
    blurred = blur @ noise(*shape).ravel()
    pylops.cgls(blur, blurred, cp.zeros_like(blurred), niter=iterations, tol=0, callback=callback)


def deblurring_a_stack():
    """PyLops deblurs a whole stack of images as one problem."""
    deblur((batch_of(32), 1000, 1000), 5)


def solver_history():
    """A callback of a PyLops solver keeps every iterate."""
    history = []
    deblur((1500, 1500), 100, lambda x: history.append(to_keep(x.copy())))


def denoised_crops():
    """PyProximal denoises frames, and the job keeps a corner of each."""
    import pylops
    import pyproximal
    from pyproximal.optimization.primaldual import PrimalDual

    gradient, corners = pylops.Gradient((2048, 2048), kind="forward", dtype="float32"), []
    for _ in range(50):
        frame = noise(2048 * 2048)
        terms = pyproximal.L2(b=frame), pyproximal.L21(ndim=2, sigma=0.1)
        corner = PrimalDual(*terms, gradient, frame, 0.3, 0.3, niter=2)[:4096]
        corners.append(corner.copy() if "copy views" in EDITS else corner)


def tomography():
    """httomolibgpu's pipeline needs more at each stage than at the one before."""
    sys.modules.setdefault("httomolibgpu.recon.algorithm", Mock())  # It needs the ASTRA toolbox.
    from httomolibgpu.prep import normalize, phase, stripe

    shape = batch_of(900), 48, 1280
    raw = (noise(*shape) * 20_000 + 10_000).astype("H")
    flats, darks = (cp.full((10, *shape[1:]), level, "H") for level in (40_000, 100))
    data = normalize.dark_flat_field_correction(raw, flats, darks)
    data = stripe.remove_stripe_fw(normalize.minus_log(data))
    phase.paganin_filter(cp.abs(data) + 1)


def one_large_batch():
    """CuPy's ndimage filters batches of images, and one batch is much larger than the others."""
    from cupyx.scipy import ndimage

    for step in range(60):
        images = noise(batch_of(64) if step == 45 else 20 + step % 5, 1024, 1024)
        cp.hypot(ndimage.sobel(images, 1), ndimage.sobel(images, 2)).max()


def spectra():
    """CuPy's signal routines take recordings of many lengths, and keep a plan for each."""
    from cupyx.scipy import signal

    taps = noise(513)
    for step in range(12):
        signal.fftconvolve(noise(batch_of(16), 900_000 + 70_001 * (step * 7 % 12)), taps[None])


def language_model():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config(n_layer=4, vocab_size=8000))


def tokens(rows):
    import torch

    return torch.randint(8000, (rows, 256), device="cuda")


def fine_tuning():
    """Transformers' GPT-2 trains on batches that are too large."""
    import torch

    model = language_model()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        batch = tokens(batch_of(64))
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def evaluation():
    """An evaluation of GPT-2 adds up losses that still have their graphs."""
    model, total = language_model().eval(), 0
    for _ in range(30):
        batch = tokens(batch_of(2))
        loss = model(batch, labels=batch).loss
        total += loss.item() if "detach" in EDITS else loss


def embeddings():
    """A job keeps the last token's hidden state from each batch."""
    import torch

    model, kept = language_model().eval(), []
    for _ in range(100):
        with torch.no_grad():
            last = model.transformer(tokens(16)).last_hidden_state[:, -1]
        kept.append(last.clone() if "copy views" in EDITS else last)


def image_classifier():
    """TorchVision's ResNet-50 trains on batches that are too large."""
    import torch
    from torchvision.models import resnet50

    model = resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    for _ in range(3):
        model(torch.rand(batch_of(64), 3, 224, 224, device="cuda")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def many_small_solves():
    """This job does not fail. It makes many small arrays, so recording costs it the most."""
    for size in range(200, 240, 4):
        deblur((size, size), 150)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
