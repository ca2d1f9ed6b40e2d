"""What the tests of an objmod child in another library's model share."""

import objmod as om
from objmod import nn
from tests.coming_from import PAGE
from tests.manual import blocks_of


def child():
    """It has a frozen weight, statistics and a stream."""
    rng = om.Rng(0)
    linear = om.freeze(nn.Linear(2, 2, key=rng), "weight")
    return nn.Sequential(linear, nn.BatchNorm(2), nn.Dropout(0.25, key=rng))


def run_recipe(title, **names):
    """Run the manual's recipe for a library that not every test run has. Gives its names."""
    (block,) = [block for block in blocks_of(PAGE) if block.info == f'py title="{title}"']
    exec(block.text, names)
    return names
