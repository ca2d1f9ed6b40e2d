import pickle

import pytest

import objmod as om
from tests.models import Box, Gain


@pytest.mark.parametrize("cls", [om.MutationError, om.StructureError, om.CheckpointError])
def test_errors_share_a_base_and_pickle(cls):
    error = pickle.loads(pickle.dumps(cls("message")))
    assert (type(error), str(error)) == (cls, "message")
    assert isinstance(error, om.ObjmodError)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: setattr(Gain(), "typo", 1),
        lambda: Box({1}),
        lambda: om.split(Gain(), om.Buffer),
        lambda: om.filter_jit(lambda: setattr(Gain(), "typo", 1))(),
    ],
)
def test_errors_as_raised_pickle(misuse):
    with pytest.raises(om.ObjmodError) as caught:
        misuse()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), str(error)) == (caught.type, str(caught.value))
