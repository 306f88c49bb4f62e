"""The programs of `test_handover.py` that need PyTorch, each of which prints its figures."""

import json
import multiprocessing
import sys
import time

import torch
import torch.multiprocessing  # Importing it registers how tensors are pickled for its IPC.

import allocator
from benchmarks.cores import move_to_a_core

MiB = 1 << 20
WIDTHS = {"small": 128, "medium": 768, "large": 2048}


def transformer(width, layers):
    layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0, batch_first=True)
    return torch.nn.TransformerEncoder(layer.cuda(), layers, enable_nested_tensor=False)


def timed(action):
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def training(library):
    """Time training steps under a tag, and then put the trainer to sleep and wake it."""
    pool = None if library == "PyTorch" else allocator.install(growth=library)
    if pool:
        allocator.install_torch()

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with allocator.tagged("actor"):
        model, x = transformer(1024, 11), torch.randn(4, 64, 1024, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        row = {"step (ms)": min(timed(step) for _ in range(25)) * 1e3}
    if pool:
        live, times = pool.stats().allocated_bytes, []
        for number in range(10):
            move_to_a_core(number)
            asleep = timed(lambda: pool.offload("actor"))
            stats = pool.stats()
            times.append((asleep, timed(lambda: pool.restore("actor", keep_host=True))))
            with allocator.tagged("actor"):
                step()
        row |= {"live MiB": live / MiB, "share that stays": stats.reserved_bytes / live}
        on_host = torch.empty(live, dtype=torch.uint8, pin_memory=True)
        on_device = on_host.cuda()
        copies = (lambda: on_host.copy_(on_device)), (lambda: on_device.copy_(on_host))
        for name, ours, copy in zip(
            ("sleep", "wake"), zip(*times, strict=True), copies, strict=True
        ):
            row[f"{name}, over a copy"] = min(ours) / min(timed(copy) for _ in range(3))
    return row


def graph_scratch(growth):
    pool = allocator.install(growth=growth)
    allocator.install_torch()
    with allocator.tagged("graph"):
        x = torch.ones(128 * MiB, device="cuda")
        (x * 2 + 1).sum()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = (x * 2 + 1).sum()
    scratch = pool.stats().frozen_bytes
    pool.offload("graph")
    left = pool.stats().reserved_bytes
    pool.restore("graph")
    graph.replay()
    assert float(total) == 3 * x.numel()
    return {"scratch MiB": scratch / MiB, "MiB that stay": left / MiB}


def _read(pipe):
    torch.zeros(1, device="cuda")
    for number, count in enumerate(iter(pipe.recv, 0)):
        opened = []
        for _ in range(count):
            item = pipe.recv()
            item = item.open() if isinstance(item, allocator.SharedArray) else item
            opened += item if isinstance(item, list) else [item]
        pipe.send("opened")
        total = sum(float(torch.from_dlpack(each).flatten()[-1]) for each in opened)
        del item, opened
        torch.cuda.synchronize()
        move_to_a_core(number)
        pipe.send(total)


def sharing(library):
    """Time 300 tensors from the owner's first call until the reader has opened them all."""
    if library != "PyTorch":
        allocator.install(growth=library)
        allocator.install_torch()
    wrap = (lambda item: item) if library == "PyTorch" else allocator.share
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    (reader := context.Process(target=_read, args=(theirs,), daemon=True)).start()
    theirs.close()

    def hand_over(items):
        pipe.send(len(items))
        for item in items:
            pipe.send(wrap(item))
        pipe.recv()

    row = {}
    for name, width in WIDTHS.items():
        tensors = list(transformer(width, 25).state_dict().values())
        expected = sum(float(each.flatten()[-1]) for each in tensors)
        for how, items in {"together": [tensors], "one by one": tensors}.items():
            times = []
            for number in range(10):
                move_to_a_core(number)
                times.append(timed(lambda items=items: hand_over(items)))
                assert pipe.recv() == expected
            row[f"{name}, {how}"] = min(times) * 1e3
    pipe.send(0)
    reader.join()
    return row


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
