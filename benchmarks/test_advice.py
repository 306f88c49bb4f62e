"""The diagnosis, judged by its outcome, and what a report costs a job."""

import importlib.util
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from allocator.support.sizes import parse_size
from benchmarks.misses import within
from tests.commands import spawn

pytestmark = pytest.mark.gpu

# Each job has its package, and its limit as a share of its own peak of live bytes.
JOBS = {
    "mri_slices": ("sigpy", 0.7),
    "mri_gridding": ("sigpy", 0.7),
    "deblurring_a_stack": ("pylops", 0.7),
    "solver_history": ("pylops", 0.7),
    "denoised_crops": ("pyproximal", 0.7),
    "tomography": ("httomolibgpu", 0.78),
    "one_large_batch": ("cupyx", 0.7),
    "spectra": ("cupyx", 0.78),
    "fine_tuning": ("transformers", 0.7),
    "evaluation": ("transformers", 0.7),
    "embeddings": ("transformers", 0.7),
    "image_classifier": ("torchvision", 0.7),
}
EDITS = {
    r"`\.(copy|clone)\(\)` of each view": "copy views",
    r"`\.item\(\)`": "detach",
    "move it to the host": "move to the host",
    "smaller batch|split the largest batches": "smaller batches",
}


def run(job, *flags, edits=()):
    with_torch = ["--torch"] if JOBS.get(job, [""])[0] in ("transformers", "torchvision") else []
    return spawn("run", *with_torch, *flags, "-m", "benchmarks.failing_jobs", job, *edits)


def remedy_in(sentence):
    """Return the flags and the edits for the first remedy that a sentence names."""
    remedies = [
        (found.start(), [f"--{found[1]}={found[2]}"], [])
        for found in re.finditer(r'`(\w+)="(\w+)"`', sentence)
    ]
    for pattern, edit in EDITS.items():
        remedies += [(found.start(), [], [edit]) for found in re.finditer(pattern, sentence)]
    return min(remedies, default=(0, [], []))[1:]


def follow_the_advice(job, folder):
    """Make a job fail, do as its first sentence says, and return whether it then finishes."""
    unlimited = run(job)
    assert unlimited.returncode == 0, unlimited.stderr
    peak = parse_size("peak", re.search(r"peak (.*?) live", unlimited.stderr)[1].replace(",", ""))
    limit = f"--limit={int(JOBS[job][1] * peak)}"
    failed = run(job, limit, "--report", folder / f"{job}.html")
    assert failed.returncode == 1, failed.stderr
    diagnosis = failed.stderr[failed.stderr.index("The job ran out") :]
    flags, edits = remedy_in(diagnosis.splitlines()[0])
    has_finished = run(job, limit, *flags, edits=edits).returncode == 0
    print(f"{job}, with {[*flags, *edits]}, finished: {has_finished}\n{diagnosis}", flush=True)
    return has_finished


@pytest.mark.timeout(900)
def test_jobs_finish_once_the_first_sentence_is_followed(figures, tmp_path):
    for package, _ in JOBS.values():
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    with ThreadPoolExecutor(len(JOBS)) as threads:
        outcomes = [*threads.map(follow_the_advice, JOBS, [tmp_path] * len(JOBS))]
    for job, has_finished in zip(JOBS, outcomes, strict=True):
        figures["Jobs that finish after the advice"][job]["finished"] = int(has_finished)
    assert all(outcomes)


def test_what_a_report_costs(figures, tmp_path):
    pytest.importorskip("pylops")

    def seconds(*flags):
        start = time.perf_counter()
        assert run("many_small_solves", *flags).returncode == 0
        return time.perf_counter() - start

    pairs = [(seconds(), seconds("--report", tmp_path / "r.html")) for _ in range(3)]
    plain, reported = map(min, zip(*pairs, strict=True))
    row = {"seconds": plain, "with --report": reported, "ratio": reported / plain}
    figures["The cost of a report"]["PyLops, many small solves"] = row
    within({"cost of a report": (reported / plain, 1.2)})
