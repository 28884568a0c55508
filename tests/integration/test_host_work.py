"""What a layer asks of a GPU's host, as benchmarks/host_work counts it."""

import pytest

from benchmarks.host_work.__main__ import ROOT, Counts, list_events
from tests.environment import needs

pytestmark = needs("megatron-core")


@pytest.mark.slow
@pytest.mark.any_version
def test_launches_uploads_and_syncs(tmp_path):
    events = list_events(ROOT, tmp_path / "recording.pt")
    assert {layout: Counts.of(names) for layout, names in events.items()} == {
        "EP=1": (33, 0, 0),
        "EP=1, a module per expert": (33, 0, 0),
        "EP=1, fp32 router": (37, 0, 0),
        "EP=8": (61, 0, 1),
        "EP=8, fp32 router": (65, 0, 1),
    }
