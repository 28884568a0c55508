"""`ranks_per_node="auto"`: finding the nodes, choosing between one level and two, and the bytes against stock's."""

import dataclasses
import itertools
from fractions import Fraction
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import moekit
from benchmarks.scale import Job, sent_by_moekit, sent_by_stock
from moekit.config.derived import GroupLimit
from moekit.distributed import nodes
from moekit.distributed.nodes import Nodes, node_label
from moekit.distributed.placement import ExpertPlacement
from moekit.token_dispatcher.levels import rows_across
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.traffic import BytesAcross, on_nodes
from tests.unit_tests.moe.test_derivatives import WITHOUT_SCRIPTS
from tests.unit_tests.token_dispatcher.test_scale import layer_with
from tests.unit_tests.token_dispatcher.test_static import refusal_to_capture

pytestmark = pytest.mark.any_version

TWO_BY_TWO = [0, 0, 1, 1]


def job_of(experts, k, node_sizes, slices=1, hidden=4096, **fields):
    config = moekit.MoEConfig(
        hidden_size=hidden, num_moe_experts=experts, moe_router_topk=k, moe_router_pre_softmax=True, **fields
    )
    return Job(config, Nodes([node for node, size in enumerate(node_sizes) for _ in range(size)]), slices)


def groups(count, kept):
    return {"moe_router_num_groups": count, "moe_router_group_topk": kept}


@pytest.mark.parametrize(
    ("first", "second", "share_a_node"),
    [
        (("gpu1", "a", {"GROUP_RANK": "0", "LOCAL_RANK": "0"}), ("gpu1", "a", {"GROUP_RANK": "0", "RANK": "1"}), True),
        (("gpu1", "a", {"GROUP_RANK": "0"}), ("gpu1", "a", {"GROUP_RANK": "1"}), False),
        (("gpu1", "a", {"SLURM_PROCID": "0"}), ("gpu1", "a", {"SLURM_PROCID": "1"}), True),
        (("gpu1", "a", {}), ("gpu2", "b", {}), False),
        (("gpu1", "a", {"GROUP_RANK": "0"}), ("gpu2", "b", {"GROUP_RANK": "0"}), False),  # a torchrun for each task
        (("trainer", "a", {}), ("trainer", "b", {}), False),  # containers with one name on two machines
        (("pod1", "a", {}), ("pod2", "a", {}), False),  # between which NCCL uses the network
        (("pod1", "a", {"NCCL_HOSTID": "gpu1"}), ("pod2", "a", {"NCCL_HOSTID": "gpu1"}), True),
    ],
)
def test_a_node_is_a_host_of_nccls_and_one_torchrun(first, second, share_a_node, tmp_path):
    labels = set()
    for rank, (host, boot_id, environment) in enumerate((first, second)):
        (tmp_path / "boot_id").write_text(boot_id)
        with (
            patch.dict("os.environ", environment, clear=True),
            patch("socket.gethostname", return_value=host),
            patch.object(nodes, "_BOOT_ID", tmp_path / "boot_id"),
        ):
            labels.add(node_label(rank, "auto"))
    assert len(labels) == 2 - share_a_node


def test_without_a_readable_boot_id_the_host_name_is_enough(tmp_path):
    with patch.object(nodes, "_BOOT_ID", tmp_path / "missing"):
        label = node_label(0, "auto")
    with patch.object(nodes, "_BOOT_ID", tmp_path):  # it exists, and even root cannot read it
        assert node_label(1, "auto") == label


@pytest.mark.parametrize("limit", [None, GroupLimit(4, 2, "max"), GroupLimit(3, 1, "max")], ids=str)
@pytest.mark.parametrize(("labels", "slices"), [("aabbcc", 1), ("abaabc", 1), ("aaabbb", 2)])
def test_the_expected_rows_are_the_mean_over_every_choice_of_experts(labels, slices, limit):
    placement = ExpertPlacement(12, ep_size=6 // slices, tp_size=slices)
    count, kept = limit[:2] if limit else (1, 1)
    rows = []
    for chosen in itertools.combinations(range(count), kept):
        for experts in itertools.combinations([each for each in range(12) if each * count // 12 in chosen], 3):
            ranks = [[rank for rank in range(6) if rank // slices == each // (2 * slices)] for each in experts]
            for source in labels:
                away = [{rank for rank in each if labels[rank] != source} for each in ranks]
                by_node = [{labels[rank] for rank in each} for each in away]
                rows.append((sum(map(len, by_node)), len(set().union(*away)), len(set().union(*by_node))))
    means = tuple(Fraction(6 * sum(column), len(rows)) for column in zip(*rows, strict=True))
    assert rows_across(placement, Nodes(labels), 3, limit) == means


def test_a_routing_may_have_more_slots_than_a_token_can_have_experts():
    rows = rows_across(ExpertPlacement(16, ep_size=4), Nodes(TWO_BY_TWO), 10, GroupLimit(4, 2, "max"))
    assert (rows.one_level, rows.two_levels) == (4, 4 * Fraction(5, 6))  # a token takes two whole ranks of the four


@pytest.mark.parametrize(
    ("job", "two_levels"),
    [
        (job_of(64, 8, [4, 4]), True),
        (job_of(64, 8, [8]), False),
        (job_of(64, 8, [1] * 8), False),
        (job_of(64, 1, [4, 4]), False),  # the rows are the same either way
        (job_of(64, 1, [4, 4], slices=2), True),
        (job_of(64, 2, [4, 4]), False),  # they would save 20%
        (job_of(64, 3, [4, 4]), True),  # 34%
        (job_of(256, 8, [8] * 16), False),  # 17%
        (job_of(256, 8, [8] * 16, **groups(8, 4)), True),  # 31%
        (job_of(256, 8, [8] * 32, **groups(8, 4)), True),  # 18%, but one level would send more than stock
    ],
)
def test_worked_choices(job, two_levels):
    assert job.takes_two_levels() == two_levels


@st.composite
def jobs(draw):
    slices = draw(st.sampled_from([1, 1, 2, 4]))
    node_sizes = [draw(st.sampled_from([8, 4, 2, 1]))] * draw(st.sampled_from([2, 3, 4, 8]))
    assume(sum(node_sizes) % slices == 0)
    owners = sum(node_sizes) // slices
    experts = owners * draw(st.sampled_from([1, 2, 4, 16]))
    count, kept = draw(st.sampled_from([(1, 1), (1, 1), (8, 4), (4, 1), (owners, 3)]))
    k = draw(st.sampled_from([8, 6, 4, 2, 1]))
    assume(experts % count == 0 and kept <= min(count, k) and k <= kept * experts // count)
    return job_of(experts, k, node_sizes, slices, draw(st.sampled_from([1024, 4096, 7168])), **groups(count, kept))


@settings(max_examples=40)
@given(jobs(), st.sampled_from([0.0, 0.45, 3.0]), st.integers(0, 99))
@example(job_of(128, 8, [8] * 32, slices=2), 0.45, 0)  # Qwen3-235B on 256 ranks
@example(job_of(256, 8, [8] * 32, hidden=7168, **groups(8, 4)), 0.45, 0)  # DeepSeek-V3
def test_no_default_layout_sends_more_between_nodes_than_stock(job, spread, seed):
    """Whatever the routing, it sends no more rows. The saved rows pay for the ids, unless none can be saved."""
    torch.manual_seed(seed)
    ids = job.draw_ids(256, spread)
    ours = sent_by_moekit(job, ids, job.takes_two_levels())
    stock = sent_by_stock(job, ids)
    assert ours.rows <= stock.rows
    k = job.config.moe_router_topk
    placement = job.placements()[0]
    experts_per_node = placement.experts_per_rank * max(len(job.nodes.members[0]) // job.slices, 1)
    if k > 1 and experts_per_node > 1 and spread < 1:
        assert ours.total <= stock.total
    pairs = placement.num_ranks * (placement.num_ranks - len(job.nodes.members[0]))
    more_counts = 2 * placement.num_ranks + job.nodes.count + 1 - placement.num_experts
    assert ours.total - stock.total <= (16 * k - 4) * ours.rows + 8 * more_counts * pairs


def test_no_more_rows_than_stock_where_only_one_experts_slices_share_a_node():
    """Two levels would save little if all experts were equally popular. Here every token takes that expert."""
    job = job_of(64, 4, [16], slices=2)._replace(nodes=Nodes([0, 0, *range(1, 8), *range(1, 8)]))
    ids = [torch.tensor([[0, 8, 16, 24]])] * 16
    assert sent_by_moekit(job, ids, job.takes_two_levels()).rows <= sent_by_stock(job, ids).rows


def _step(labels, **options):
    """The layer is built on the meta device, by one rank after another."""
    for rank in range(4):
        if rank == dist.get_rank():
            layer = moekit.MoELayer(
                dataclasses.replace(layer_with().config, init_model_with_meta_device=True, **options), dist.group.WORLD
            )
        dist.barrier()
    torch.manual_seed(0)
    layer.to_empty(device=device()).reset_parameters()
    x = randn(20, layer.config.hidden_size, grad=True) * dist.get_rank()
    with on_nodes(labels):
        layer(x)
    layer.token_dispatcher.traffic.pop()
    with BytesAcross(TWO_BY_TWO) as across:
        layer(x).sum().backward()
    return across.sent, layer.token_dispatcher.traffic.pop()


@pytest.mark.parametrize(
    ("labels", "options", "same_as"),
    [
        ([0] * 4, {}, None),
        (TWO_BY_TWO, {"moe_router_topk": 2, "hidden_size": 512}, None),
        (TWO_BY_TWO, {"moe_router_topk": 6}, 2),
        (TWO_BY_TWO, {"moe_token_dispatcher_type": "allgather"}, 2),
        (TWO_BY_TWO, {"static_dispatch": True}, 2),
    ],
    ids=str,
)
def test_the_default_sends_the_bytes_of_what_it_chooses(labels, options, same_as):
    sent = {size: run_on(4, _step, labels, ranks_per_node=size, **options) for size in (None, 2)}
    assert run_on(4, _step, labels, **options) == sent[same_as]
    assert sent[None] != sent[2]


def _with_a_loss_turned_off_on_one_rank(options):
    """That rank goes straight to its counts, while the others check that all will join the loss's collective."""
    loss = {"moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 0.1}
    layer = layer_with(moe_router_topk=6, **loss, **options)
    with on_nodes(TWO_BY_TWO):
        layer(randn(4, 6))
    assert layer.token_dispatcher.relays is not None
    if dist.get_rank() == 1:
        layer.config.moe_aux_loss_coeff = 0.0
    with pytest.raises(ValueError, match=r"moe_aux_loss_coeff is 0\.1 on rank 0 and 0\.0 on rank 1"):
        layer(randn(4, 6))


@pytest.mark.parametrize("options", [{}, {"max_rank_load": 1.0, "overlap_chunks": 2}], ids=str)
def test_ranks_that_come_to_disagree_all_say_so(options):
    run_on(4, _with_a_loss_turned_off_on_one_rank, options)


def _captured_at_once():
    layer = layer_with()
    x = randn(3, 6)
    with BytesAcross(TWO_BY_TWO) as across:
        refusal = refusal_to_capture(layer.token_dispatcher.count, x, moekit.Routing(x.long() * 0, x), True)
    assert "one call, in which its ranks find their nodes" in refusal
    assert across.sent == 0


def test_the_nodes_are_never_sought_during_a_capture():
    run_on(4, _captured_at_once)


@WITHOUT_SCRIPTS
def _transformed():
    """The layer's first call, which finds the nodes, is inside a transform."""
    torch.manual_seed(dist.get_rank())
    x, tangent = randn(2, 3 * dist.get_rank(), 6)
    results = []
    for size in ("auto", None):
        layer = layer_with(ranks_per_node=size, moe_router_topk=6, moe_grouped_gemm=False)
        with on_nodes(TWO_BY_TWO):
            gradient = torch.func.grad(lambda x, layer=layer: layer(x).square().sum())(x)
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(layer(leaf).square().sum(), leaf, create_graph=True)
        (second,) = torch.autograd.grad((first * tangent).sum(), leaf)
        results.append({"grad": gradient, "jvp": torch.func.jvp(layer, (x,), (tangent,))[1], "second": second})
        assert (layer.token_dispatcher.relays is None) == (size is None)
    assert_near(*results)


def test_transforms_and_second_derivatives_go_through_the_relays():
    run_on(4, _transformed)
