"""Getting a jitted function onto its warm path, and telling which path a call took."""

import sys

import objmod as om


def files_run(fn):
    """The file of each of objmod's Python functions that `fn()` runs."""
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        fn()
    finally:
        sys.setprofile(None)
    return [name for name in files if name.startswith(om.__path__[0])]


def is_slow(fn):
    return any(name.endswith("entry.py") for name in files_run(fn))


def warm(jitted, /, *args, **kwargs):
    """The result of a call that a plan must serve; or the test would not reach a plan's guards."""
    results = []
    assert not is_slow(lambda: results.append(jitted(*args, **kwargs))), "no plan served the call"
    return results.pop()


def twice(jitted, /, *args, **kwargs):
    """The results of a call by either path, and of a warm one."""
    return [jitted(*args, **kwargs), warm(jitted, *args, **kwargs)]
