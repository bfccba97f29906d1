"""Seeded histories of faults, through the verdicts that a real group uses."""

import logging
from random import Random

import pytest

from oarlock.group.messages import TICK_S
from support.simulated_group import Group

BOUNDS = {"frozen_timeout": 1, "unreachable_timeout": 1.5, "stalled_timeout": 2, "startup_timeout": 6}
REASONS = {"dead": "Exited", "raised": "Raised", "stopped": "Frozen", "stuck": "Stalled"}


@pytest.fixture(autouse=True)
def silent():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def random_group(seed, **config):
    random = Random(seed)
    return Group(random, *random.choice([(1, 1), (1, 3), (2, 1), (2, 2), (3, 1)]), **BOUNDS, **config), random


def replace_lost_members(group):
    """The operator's part."""
    for node in group.leader.roster.missing:
        newest = max((m for m in group.members if m.node_rank == node), key=lambda m: m.incarnation)
        if newest.cut_off or newest.ending:
            group.add_member(node, incarnation=newest.incarnation + 1, prepare_left=group.random.randrange(4))


def strike(group, random):
    workers = [member for member in group.members if member.node_rank and not member.ending]
    ranks = group.live_ranks()
    if workers and random.random() < 0.4:
        worker = random.choice(workers)
        if random.random() < 0.7:
            worker.cut_off = not worker.cut_off
        else:
            worker.leaving = True
            group.add_member(
                worker.node_rank, incarnation=len(group.members), prepare_left=random.randrange(4)
            )
    elif ranks and (rank := random.choice(ranks)).condition == "well":
        rank.condition = random.choice(list(REASONS))


def test_every_history_converges_and_epochs_never_mix():
    restarts = 0
    for seed in range(1000):
        group, random = random_group(seed, max_restarts=100)
        group.settle()
        for _ in range(random.randrange(1, 5)):
            group.busy = random.random() < 0.7
            strike(group, random)
            group.run(random.randrange(8) * TICK_S)
            if random.random() < 0.5:
                replace_lost_members(group)
        group.busy = True
        for member in group.members:
            member.cut_off &= random.random() < 0.5  # the others come back, replaced or not

        def healthy(group=group):
            replace_lost_members(group)
            if group.leader.phase != "Ready":
                return False
            current = [group.forked[group.leader.epoch, number] for number in range(group.size)]
            return all(rank.condition == "well" and not (m.cut_off or m.ending) for rank, m in current)

        group.run_until(healthy)
        restarts += group.leader.epoch - 1
    assert restarts > 1000


def test_a_single_fault_is_named_within_its_bound():
    for seed in range(600):
        group, random = random_group(seed)
        group.settle()
        group.run(random.randrange(3) * TICK_S)
        condition, number = random.choice(list(REASONS)), random.randrange(group.size)
        group.busy = condition == "stuck" or random.random() < 0.5
        rank = group.rank(number)
        if condition == "stuck":  # outside a collective, so the others get into the next one
            rank.marks = min(peer.marks for peer in group.live_ranks())
        rank.condition = condition
        took_s = group.run_until(lambda group=group: group.leader.epoch == 2)
        [failure] = group.leader.history.failures
        assert (failure.rank, failure.reason) == (number, REASONS[condition]), seed
        assert took_s <= {"stopped": 1, "stuck": 2 + 2 * TICK_S}.get(condition, 0) + 3 * TICK_S, seed
        group.settle()
        assert group.leader.epoch == 2, seed


def test_no_healthy_group_restarts():
    for seed in range(500):
        group, random = random_group(seed)
        group.load_ticks = random.choice([1, 2, 40])  # a slow load advances
        group.settle()
        for _ in range(3):
            group.busy = random.random() < 0.7
            rank, member = group.forked[1, random.randrange(group.size)]
            nuisance = random.choice(["blip", "starved", "stuck", "stopped", "none"])
            if nuisance == "blip":
                member.cut_off = member.node_rank > 0
            elif nuisance != "none":
                rank.condition = nuisance
            group.run({"starved": 3, "stuck": 1.25}.get(nuisance, 0.75))
            member.cut_off, rank.condition = False, "well"
            group.run(0.75)
        assert (group.leader.epoch, group.leader.phase) == (1, "Ready"), seed
