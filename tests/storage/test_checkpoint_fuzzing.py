"""Whatever a header or an index holds, the result is a load or a CheckpointError."""

import collections

from tests.storage.fuzzing import fuzz


def test_damaged_headers_metadata_and_indexes(tmp_path):
    outcomes = collections.Counter(fuzz(tmp_path, range(1000)))
    # Cases that all failed at the first check would test nothing after it.
    assert outcomes["loaded"] > 50 and outcomes["refused"] > 500
