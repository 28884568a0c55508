import torch

from moekit.distributed.placement import ExpertPlacement

IDS = torch.tensor([[-1, 0, 3], [4, 5, 7]])


def test_eight_experts_on_four_owners_of_two_slices():
    placement = ExpertPlacement(8, ep_rank=2, ep_size=4, tp_rank=1, tp_size=2)
    assert (placement.rank, placement.num_ranks, list(placement.local_experts)) == (5, 8, [4, 5])
    owners = placement.expert_to_owner(IDS)
    assert owners.tolist() == [[-1, 0, 1], [2, 2, 3]]
    assert placement.owner_to_ranks(owners).tolist() == [[-1, -1, 0, 1, 2, 3], [4, 5, 4, 5, 6, 7]]
    assert placement.expert_to_local(IDS).tolist() == [[-1, -1, -1], [0, 1, -1]]
    assert placement.for_each_rank(torch.tensor([9, 8, 7, 6])).tolist() == [9, 9, 8, 8, 7, 7, 6, 6]


def test_a_rank_that_is_alone_holds_every_expert():
    placement = ExpertPlacement.over(8, None)
    assert placement.expert_to_local(IDS).tolist() == IDS.tolist()
    assert placement.expert_to_owner(IDS).tolist() == [[-1, 0, 0], [0, 0, 0]]
