"""A PyTorch training loop whose batches CuPy prepares. It prints its figures as JSON.

The argument is a growth mode, or "separate" for the two libraries' own pools.
"""

import itertools
import json
import statistics
import sys
import time

import cupy as cp
import torch
from torch import nn

import allocator

STEPS, WARM_STEPS, BATCH, SIDE = 120, 20, 128, 64


def prepare(step):
    """Standardise, gamma-correct and shrink raw images, whose size changes between batches."""
    scale = 3 + step % 3
    random = cp.random.RandomState(step)
    raw = random.random_sample((BATCH, 3, SIDE * scale, SIDE * scale), dtype="f")
    images = cp.power(raw * 0.9 + 0.05, 2.2)
    images = (images - images.mean((2, 3), keepdims=True)) / images.std((2, 3), keepdims=True)
    small = images.reshape(BATCH, 3, SIDE, scale, SIDE, scale).mean((3, 5))
    return torch.from_dlpack(small), torch.from_dlpack(small[:, 0, 0, :10].argmax(1))


def network():
    widths, layers = (3, 64, 128, 128, 256), []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.GELU()]
    return nn.Sequential(*layers, nn.AvgPool2d(SIDE), nn.Flatten(), nn.Linear(widths[-1], 10))


def main(mode):
    pool = None if mode == "separate" else allocator.install_torch(allocator.install(growth=mode))
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    model = network().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    losses, times = [], []
    for step in range(STEPS):
        start = time.perf_counter()
        images, labels = prepare(step)
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    if pool:
        peak = pool.stats().peak_reserved_bytes
    else:  # Neither pool gives anything back, so their peaks coincide.
        peak = cp.get_default_memory_pool().total_bytes() + torch.cuda.max_memory_reserved()
    step_time = statistics.fmean(times[WARM_STEPS:])
    print(json.dumps({"losses": losses, "step": step_time, "peak": peak}))


if __name__ == "__main__":
    main(sys.argv[1])
