import sys
import types

import pytest


@pytest.fixture
def install(monkeypatch):
    """Makes a Python module that seems to come from an installed package."""

    def install(name, source):
        package = types.ModuleType(name)
        package.__file__ = f"site-packages/{name}.py"
        monkeypatch.setitem(sys.modules, name, package)
        exec(source, vars(package))
        return package

    return install
