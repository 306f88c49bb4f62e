"""Other people's PyTorch models, with random weights, each run from an empty cache."""

from functools import cache, partial

import torch
import torchvision
import transformers

from benchmarks.idioms import Idioms
from benchmarks.idioms.in_torch import install, reserved, reset, synchronize

__all__ = ["IDIOMS", "install", "reserved", "reset", "synchronize"]

IDIOMS = Idioms()
job = IDIOMS.job(1.03, 1.08)


@cache
def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4)).cuda().eval()


@cache
def resnet():
    batches = [torch.rand(32, 3, 128, 128).pin_memory() for _ in range(4)]
    return torchvision.models.resnet18().cuda().eval().requires_grad_(False), batches


@job
def generate_with_gpt2():
    prompts = torch.arange(16 * 64, device="cuda").reshape(16, 64)
    return partial(gpt2().generate, prompts, max_new_tokens=60, do_sample=False, pad_token_id=0)


@job
def classify_with_a_prefetch_stream():
    (model, batches), side = resnet(), torch.cuda.Stream()

    def run():
        for batch in batches * 15:
            with torch.cuda.stream(side):
                images = batch.cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            images.record_stream(torch.cuda.current_stream())
            model(images)

    return run


@job
def classify_with_a_graph():
    model, batches = resnet()
    model(images := batches[0].cuda())

    def run():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            scores = model(images)
        for batch in batches * 15:
            images.copy_(batch)
            graph.replay()
            scores.argmax(1)

    return run
