"""The plan of replicas, and the nodes, as pure functions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moekit.distributed.nodes import Nodes
from moekit.token_dispatcher.replica_plan import own_ends, plan_replicas, runs_of

pytestmark = pytest.mark.any_version


def test_the_worked_example():
    assert plan_replicas(np.array([9, 3, 7, 4, 1, 0]), np.zeros(3), 1.25) == [(0, 2, 2), (2, 2, 1)]


def test_a_balanced_step_lends_nothing():
    assert plan_replicas(np.array([11, 10, 9, 10]), np.zeros(4), 1.1) == []
    assert plan_replicas(np.array([3, 2, 2, 3]), np.zeros(4), 1.0) == []


def test_a_borrower_on_the_same_node_comes_before_an_idler_one():
    routes = np.array([16, 8, 0, 8])
    assert plan_replicas(routes, np.zeros(4), 1.5) == [(0, 2, 4)]
    assert plan_replicas(routes, np.array([0, 0, 1, 1]), 1.5) == [(0, 1, 4)]


def test_the_worked_relays():
    nodes = Nodes("aaabb")
    assert nodes.relays[:, 0].tolist() == [0, 1, 2, 0, 1]
    assert nodes.relays[:, 1].tolist() == [3, 4, 3, 3, 4]


@settings(max_examples=150)
@given(st.integers(1, 7), st.integers(1, 4), st.sampled_from([1.0, 1.01, 1.1, 2.0]), st.integers(0, 2**31))
def test_every_route_has_one_place_and_the_cap_is_met_with_the_fewest_moves(ranks, per_rank, max_rank_load, seed):
    random = np.random.default_rng(seed)
    shape = (ranks, ranks * per_rank)
    by_source = random.integers(0, 9, shape) * random.integers(0, 2, shape) * random.integers(0, 3, shape[1]) ** 2
    routes = by_source.sum(0)
    plan = plan_replicas(routes, random.integers(0, 2, ranks), max_rank_load)
    runs = runs_of(routes, ranks, plan)
    held = [[*range(rank * per_rank, (rank + 1) * per_rank)] for rank in range(ranks)]
    for replica in plan:
        assert replica.expert not in held[replica.rank]
        held[replica.rank].append(replica.expert)

    loads = np.zeros(ranks, dtype=int)
    for source, own in enumerate(by_source):
        in_run = np.searchsorted(own_ends(runs, by_source, source), np.arange(own.sum()), side="right")
        computed_by = [held[rank][slot] for rank, slot in zip(runs.ranks[in_run], runs.slots[in_run], strict=True)]
        assert computed_by == np.repeat(np.arange(len(own)), own).tolist()
        loads += np.bincount(runs.ranks[in_run], minlength=ranks)

    before = routes.reshape(ranks, -1).sum(1)
    moved = sum(replica.routes for replica in plan)
    assert moved == np.maximum(before - loads, 0).sum()
    if max_rank_load == 1:
        assert loads.max() - loads.min() <= 1
    else:
        cap = max(np.floor(max_rank_load * routes.sum() / ranks), np.ceil(routes.sum() / ranks))
        assert loads.max() <= cap
        assert moved == np.maximum(before - cap, 0).sum()
