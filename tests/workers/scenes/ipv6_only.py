"""A script with no `__main__` guard, on a machine whose only address is ::1."""

import json
import sys

import torch

import anyreel
from tests.workers.namespaces import ip, refuse_unless_isolated
from tests.workers.watching import listening

refuse_unless_isolated()
ip("link set lo up")
ip("address del 127.0.0.1/8 dev lo")


def sum_of_ranks():
    value = torch.tensor(1 + torch.distributed.get_rank())
    torch.distributed.all_reduce(value)
    return value.item()


with anyreel.Generator(sys.argv[1], device="cpu", workers=2) as generator:
    print(json.dumps({"sums": generator.on_workers(sum_of_ranks), "listening": [*listening(generator.worker_pids)]}))
