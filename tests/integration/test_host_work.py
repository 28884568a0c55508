"""Upper bounds on what a layer asks of a GPU's host, as benchmarks/host_work counts it."""

import pytest

from benchmarks.host_work.__main__ import MOST_FILES, ROOT, Counts, forward_calls, list_events, total
from tests.environment import needs

pytestmark = [needs("megatron-core"), pytest.mark.slow, pytest.mark.any_version]

MOST = {
    "EP=1": Counts(launches=33, uploads=0, syncs=0),
    "EP=1, a module per expert": Counts(launches=33, uploads=0, syncs=0),
    "EP=1, fp32 router": Counts(launches=37, uploads=0, syncs=0),
    "EP=8": Counts(launches=61, uploads=0, syncs=1),
    "EP=8, fp32 router": Counts(launches=65, uploads=0, syncs=1),
}


def test_launches_uploads_and_syncs(tmp_path):
    events = list_events(ROOT, tmp_path / "recording.pt")
    for layout, most in MOST.items():
        found = Counts.of(events[layout])
        assert {"triton", "torch"} <= {event.split()[0] for event in events[layout]}  # the count still sees both
        assert all(count <= bound for count, bound in zip(found, most, strict=True)), f"{layout}: {found}"


def test_a_forward_pass_enters_few_files_and_makes_no_more_calls_than_stocks():
    ours, stock = forward_calls()
    assert "moe/routed.py" in ours
    assert len(ours) <= MOST_FILES
    assert total(ours) <= total(stock)
