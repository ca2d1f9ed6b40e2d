"""The suite has two parts. `make test` runs the quick one, which covers every feature once.

The rest is the exhaustive crossings and the long generated runs. They are marked `full_run`, and
the mark may name cases that stay in the quick part: `but="orbit"`, or a collection of such ids.
An id may also be just one of the parameters of a case, as "Conv2d" is of "Conv2d-float32".
"""

PARTS = "quick", "rest", "all"


def part_of(item):
    mark = item.get_closest_marker("full_run")
    if mark is None or (not hasattr(item, "callspec") and "but" in mark.kwargs):
        return "quick"
    kept = mark.kwargs.get("but", ())
    case = f"-{item.callspec.id}-" if hasattr(item, "callspec") else ""
    kept = [kept] if isinstance(kept, str) else kept
    return "quick" if any(f"-{name}-" in case for name in kept) else "rest"
