"""With OBJMOD_SHORT_RUN=1, as on the oldest JAX in CI, each way of using JAX is tried only once.

That run leaves out the files below and most rows of the tables of layers and optimizers. It also
leaves out each slow test that is marked `full_run`, `but` for the case that the mark may name.
"""

import os

IS_SHORT = os.environ.get("OBJMOD_SHORT_RUN") == "1"
LEFT_OUT = ["examples", "test_docs.py", "test_docstrings.py", "test_typing.py"]


def is_in_short_run(item):
    mark = item.get_closest_marker("full_run")
    return mark is None or item.name.endswith(f"[{mark.kwargs.get('but')}]")
