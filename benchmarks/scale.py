"""Bytes across nodes and the busiest rank at 16, 64 and 256 ranks, calculated in one process. Nothing is sent.

The routes are drawn, and then go through the layer's own top-k, count of rows, plan of replicas and readdressing.
Each expert has a popularity, with a spread that gives about the skew that `make bench-skew` finds in a real model.
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch

from moekit.distributed.nodes import Nodes
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.permute import fp8, owners
from moekit.kernels.route import routing
from moekit.token_dispatcher.replica_plan import plan_replicas, readdress, with_replica_slots

RANKS_PER_NODE = 8
MAX_RANK_LOAD = 1.1
K = 8
POPULARITY = 0.45  # the spread of the experts' mean logits, where a token's own is 1


class Model(NamedTuple):
    hidden: int
    width: int
    experts: int
    rule: routing.TopKRule


MODELS = {
    "DeepSeek-V3": Model(
        7168,
        2048,
        256,
        routing.TopKRule(K, losses=False, num_groups=8, kept_groups=4, experts_per_group_score=2, score="sigmoid"),
    ),
    "Qwen3-235B": Model(4096, 1536, 128, routing.TopKRule(K)),
}


def rows_across(ids_by_source, placement, nodes):
    """That leave their node, if a token goes once to each expert, once to each rank, or once to each node."""
    one_each = ExpertPlacement(placement.num_ranks, ep_size=placement.num_ranks)
    totals = np.zeros(3)
    for source, ids in enumerate(ids_by_source):
        rows, routes = placement.for_each_rank(owners.count_by_owner(ids, placement)).numpy()
        ranks = placement.owner_to_ranks(owners.distinct_owners(ids, placement))
        relayed = owners.count_by_owner(torch.tensor([*nodes.relays[source], -1])[ranks], one_each)[0].numpy()
        away = nodes.of_rank != nodes.of_rank[source]
        # Stock sends a route to one slice of its expert, and gathers inside the node.
        totals += routes[away].sum() / placement.tp_size, rows[away].sum(), relayed[away].sum()
    return totals


def busiest(ids_by_source, placement):
    loads = sum(owners.count_by_owner(ids, placement)[1] for ids in ids_by_source)
    return float(loads.max() / loads.float().mean())


def row_of_table(model, num_ranks, tokens):
    slices = max(num_ranks // model.experts, 1)
    placements = [
        ExpertPlacement(model.experts, rank // slices, num_ranks // slices, rank % slices, slices)
        for rank in range(num_ranks)
    ]
    placement = placements[0]
    nodes = Nodes([rank // RANKS_PER_NODE for rank in range(num_ranks)])
    torch.manual_seed(0)
    popularity = POPULARITY * torch.randn(model.experts)
    ids = [
        routing.route(torch.randn(tokens, model.experts) + popularity, None, None, model.rule).ids for _ in placements
    ]

    routes = np.stack([each.flatten().bincount(minlength=model.experts) for each in ids])
    node_of_owner = nodes.of_rank[::slices]
    plan = plan_replicas(routes.sum(0), node_of_owner, MAX_RANK_LOAD)
    addresses = [readdress(own, plan, routes, each, "cpu") for own, each in zip(ids, placements, strict=True)]
    with_slots = with_replica_slots(placement)
    far_replicas = sum(
        node_of_owner[each.expert // placement.experts_per_rank] != node_of_owner[each.rank] for each in plan
    )

    # A step moves a row four times, and its routes twice. Two levels also send the ids ahead.
    bf16 = 4 * 2 * model.hidden + 2 * 8 * K
    as_fp8 = bf16 - 2 * (2 * model.hidden - fp8.row_bytes(model.hidden))
    by_route, by_rank, by_node = rows_across(ids, placement, nodes)
    copies = far_replicas * 2 * 2 * 3 * model.hidden * model.width  # there, and the gradient back
    sent = [
        by_route * (4 * 2 * model.hidden + 2 * 4),
        by_rank * bf16,
        by_node * (bf16 + 4 * K),
        by_node * (as_fp8 + 4 * K),
        rows_across(addresses, with_slots, nodes)[2] * (as_fp8 + 4 * K) + copies,
    ]
    cells = [f"{sent[0] / num_ranks / 2**20:,.0f}", *(f"{each / sent[0]:.2f}" for each in sent[1:])]
    return [*cells, f"{busiest(ids, placement):.2f} → {busiest(addresses, with_slots):.2f}", str(len(plan))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="on each rank")
    tokens = parser.parse_args().tokens
    print("| Model | Ranks | Stock, MiB a rank | moekit | Two levels | + FP8 | + replicas | Busiest rank | Copies |")
    print("|---" * 9 + "|")
    for name, model in MODELS.items():
        for num_ranks in (16, 64, 256):
            print(f"| {name} | {num_ranks} | {' | '.join(row_of_table(model, num_ranks, tokens))} |", flush=True)
