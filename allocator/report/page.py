"""Fills in the page. The template escapes every value, and the page can load nothing."""

from base64 import b64encode
from collections import defaultdict
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from allocator.cache.stats import Stats, Usage
from allocator.diagnostics.files import PathLike, replacing
from allocator.report import chart
from allocator.report.blame import shares
from allocator.report.case import Case
from allocator.report.chunk_map import chunk_map
from allocator.report.diagnosis import Diagnosis, diagnose
from allocator.report.wording import site_name
from allocator.support.sizes import format_size

_MOST_ROWS = 15
_MOST_GRAPHS = 300


def write_report(case: Case, title: str, notes: list[str], path: PathLike) -> Diagnosis:
    snapshot = case.snapshot
    by_site = shares(snapshot)
    diagnosis = diagnose(case, by_site)
    pools = defaultdict(list)
    for graph in sorted(snapshot.graphs, key=lambda graph: -graph.private_bytes)[:_MOST_GRAPHS]:
        pools[graph.pool_id].append(graph)
    stranders = sorted((s for s in by_site if s.stranded >= 1), key=lambda s: -s.stranded)
    script = _asset("page.js")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"size": lambda size: format_size(int(size)), "site": site_name}
    page = environment.from_string(_asset("page.html")).render(
        title=title,
        notes=notes,
        case=case,
        stats=snapshot.stats,
        diagnosis=diagnosis,
        chart=chart.chart(case.timeline, case.trace, snapshot.stats.limit_bytes),
        width=chart.WIDTH,
        maps={
            kind: chunk_map([chunk for chunk in snapshot.chunks if chunk.large == large])
            for kind, large in (("Large", True), ("Small", False))
        },
        tags=_tags(snapshot.stats),
        pools=sorted(pools.items(), key=lambda item: item[0] or 0),
        graphs_left_out=max(len(snapshot.graphs) - _MOST_GRAPHS, 0),
        largest=by_site[:_MOST_ROWS],
        stranders=stranders[:_MOST_ROWS],
        style=_asset("page.css"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))
    return diagnosis


def _tags(stats: Stats) -> list[tuple[str | None, Usage]]:
    """The largest, unless all memory is untagged and on the device."""
    tags = [*stats.by_tag.items()]
    tags.sort(key=lambda item: -item[1].reserved_bytes - item[1].host_bytes)
    is_plain = not (stats.by_tag.keys() - {None} or stats.host_bytes or stats.discarded_bytes)
    return [] if is_plain else tags[:_MOST_GRAPHS]


def _asset(name: str) -> str:
    return files("allocator.report").joinpath(name).read_text(encoding="utf-8")
