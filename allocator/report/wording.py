"""How the report names call sites and counts things."""

from allocator.support.call_sites import Frame

_LONGEST_PATH, _LONGEST_NAME = 48, 200


def site_name(site: Frame | None) -> str:
    """A long path keeps its last folders, or an installed file's those within its package."""
    if site is None:
        return "not recorded"
    if not site.line and "::" in site.name:  # A C++ function, whose parameters only add length.
        return site.name.replace("(anonymous namespace)", "").partition("(")[0][:_LONGEST_NAME]
    path = site.filename.rpartition("-packages/")[2]
    while len(path) > _LONGEST_PATH and "/" in path:
        path = path.partition("/")[2]
    path = path[-_LONGEST_NAME:]
    cut = "" if path == site.filename else "…/"
    return str(Frame(cut + path, site.line, site.name[:_LONGEST_NAME]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
