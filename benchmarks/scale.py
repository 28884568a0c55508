"""Bytes across nodes and the busiest rank at 16, 64 and 256 ranks, calculated in one process. Nothing is sent.

The routes are drawn, and then go through the layer's own top-k, choice of levels, counts, plans and replicas.
Each expert has a popularity, with a spread that gives about the skew that `make bench-skew` finds in a real model.
The bytes are those of one forward and backward in bf16. The tests hold both sides' sums against real ranks.
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch

from moekit import MoEConfig, Routing
from moekit.config import DispatchOptions, group_limit
from moekit.distributed.nodes import Nodes
from moekit.distributed.placement import ExpertPlacement
from moekit.distributed.traffic import ByteCounter
from moekit.kernels.permute import fp8, owners
from moekit.kernels.route import routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.counts import TokenCounts
from moekit.token_dispatcher.replica_plan import plan_replicas, readdress, with_replica_slots

RANKS_PER_NODE = 8
MAX_RANK_LOAD = 1.1
POPULARITY = 0.45  # the spread of the experts' mean logits, where a token's own is 1

MODELS = {
    "DeepSeek-V3": MoEConfig(
        hidden_size=7168,
        moe_ffn_hidden_size=2048,
        num_moe_experts=256,
        moe_router_topk=8,
        moe_router_score_function="sigmoid",
        moe_router_num_groups=8,
        moe_router_group_topk=4,
    ),
    "Qwen3-235B": MoEConfig(hidden_size=4096, moe_ffn_hidden_size=1536, num_moe_experts=128, moe_router_topk=8),
}


class Job(NamedTuple):
    config: MoEConfig
    nodes: Nodes
    slices: int = 1  # the size of expert tensor parallelism

    def placements(self):
        num_ranks = len(self.nodes.of_rank)
        experts, slices = self.config.num_moe_experts, self.slices
        return [
            ExpertPlacement(experts, rank // slices, num_ranks // slices, rank % slices, slices)
            for rank in range(num_ranks)
        ]

    def draw_ids(self, tokens, spread):
        """[T, k] for each rank."""
        config = self.config
        k = config.moe_router_topk
        rule = routing.TopKRule(k, losses=False, score=config.moe_router_score_function)
        if limit := group_limit(config, self.placements()[0].ep_size):
            per_score = max(k // limit.kept_groups, 1)
            rule = rule._replace(
                num_groups=limit.num_groups, kept_groups=limit.kept_groups, experts_per_group_score=per_score
            )
        popularity = spread * torch.randn(config.num_moe_experts)
        logits = (torch.randn(tokens, config.num_moe_experts) + popularity for _ in self.nodes.of_rank)
        return [routing.route(each, None, None, rule).ids for each in logits]

    def takes_two_levels(self):
        """With no option set."""
        config = self.config
        dispatcher = AllToAllDispatcher(self.placements()[0], None, DispatchOptions.of(config), config=config)
        return dispatcher.takes_two_levels(self.nodes, config.moe_router_topk, config.hidden_size)


class Sent(NamedTuple):
    """Between nodes, by all ranks."""

    rows: int  # in one of a step's four transfers
    row_bytes: int  # of all four, with the routes or weights that go along
    count_bytes: int

    @property
    def total(self):
        return self.rows * self.row_bytes + self.count_bytes


def sent_by_stock(job, ids_by_source):
    """A route goes once to each node with a slice of its expert, with its weight. Each expert's count goes to all."""
    nodes = job.nodes
    placement = job.placements()[0]
    has_slice = np.zeros((nodes.count, placement.ep_size), dtype=int)
    has_slice[nodes.of_rank, np.arange(placement.num_ranks) // job.slices] = 1
    rows = 0
    for node, ids in zip(nodes.of_rank, ids_by_source, strict=True):
        by_node = has_slice @ np.bincount(ids.flatten() // placement.experts_per_rank, minlength=placement.ep_size)
        rows += int(by_node.sum() - by_node[node])
    return Sent(rows, 4 * 2 * job.config.hidden_size + 2 * 2, int(_apart(nodes).sum()) * 8 * placement.num_experts)


def sent_by_moekit(job, ids_by_source, two_levels, placements=None, extra_counts=0):
    """Each rank's own dispatcher counts and plans."""
    dispatchers = [AllToAllDispatcher(each, None, backend="cpu") for each in placements or job.placements()]
    for dispatcher in dispatchers:
        dispatcher.use_nodes(job.nodes, two_levels)
    calls = [(ids, Routing(ids, ids)) for ids in ids_by_source]  # counting and planning read only the ids
    table = np.stack([torch.cat(each.own_counts(*call)) for each, call in zip(dispatchers, calls, strict=True)])
    counts = TokenCounts(*np.hsplit(table, [len(table), 2 * len(table)]), needs_grad=0)
    collectives = [
        each.plan(*call, counts, ByteCounter()).collective for each, call in zip(dispatchers, calls, strict=True)
    ]
    hops = [[each.across, each.within] if two_levels else [each] for each in collectives]
    rows = np.array([[hop.send_counts for hop in own] for own in hops]).sum(1)
    apart = _apart(job.nodes)
    row_bytes = 4 * 2 * job.config.hidden_size + 2 * 8 * job.config.moe_router_topk
    return Sent(int(rows[apart].sum()), row_bytes, int(apart.sum()) * 8 * (table.shape[1] + extra_counts + 1))


def _apart(nodes):
    return nodes.of_rank[:, None] != nodes.of_rank


def busiest(ids_by_source, placement):
    loads = sum(owners.count_by_owner(ids, placement)[1] for ids in ids_by_source)
    return float(loads.max() / loads.float().mean())


def row_of_table(config, num_ranks, tokens):
    hidden, experts = config.hidden_size, config.num_moe_experts
    job = Job(config, Nodes([rank // RANKS_PER_NODE for rank in range(num_ranks)]), max(num_ranks // experts, 1))
    placements = job.placements()
    torch.manual_seed(0)
    ids = job.draw_ids(tokens, POPULARITY)

    routes = np.stack([each.flatten().bincount(minlength=experts) for each in ids])
    node_of_owner = job.nodes.of_rank[:: job.slices]
    plan = plan_replicas(routes.sum(0), node_of_owner, MAX_RANK_LOAD)
    addresses = [readdress(own, plan, routes, each, "cpu") for own, each in zip(ids, placements, strict=True)]
    with_slots = [with_replica_slots(each) for each in placements]
    per_rank = placements[0].experts_per_rank
    far_replicas = sum(node_of_owner[each.expert // per_rank] != node_of_owner[each.rank] for each in plan)
    copies = far_replicas * 2 * 2 * 3 * hidden * config.moe_ffn_hidden_size  # there, and the gradient back

    two_levels = job.takes_two_levels()
    default = sent_by_moekit(job, ids, two_levels)
    as_fp8 = default.row_bytes - 2 * (2 * hidden - fp8.row_bytes(hidden))
    replicated = sent_by_moekit(job, addresses, two_levels, with_slots, extra_counts=experts + 1)
    sent = [
        sent_by_moekit(job, ids, two_levels=False).total,
        default.total,
        default._replace(row_bytes=as_fp8).total,
        replicated._replace(row_bytes=as_fp8).total + default.count_bytes + copies,  # it counts twice
    ]
    stock = sent_by_stock(job, ids).total
    shares = [f"{each / stock:.2f}" for each in sent]
    loads = f"{busiest(ids, placements[0]):.2f} → {busiest(addresses, with_slots[0]):.2f}"
    return [f"{stock / num_ranks / 2**20:,.0f}", shares[0], str(1 + two_levels), *shares[1:], loads, str(len(plan))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="on each rank")
    tokens = parser.parse_args().tokens
    columns = "Stock, MiB a rank | One level | Levels chosen | Default | + FP8 | + replicas | Busiest rank | Replicas"
    print(f"| Model | Ranks | {columns} |", "|---" * 10 + "|", sep="\n")
    for name, config in MODELS.items():
        for num_ranks in (16, 64, 256):
            print(f"| {name} | {num_ranks} | {' | '.join(row_of_table(config, num_ranks, tokens))} |", flush=True)
