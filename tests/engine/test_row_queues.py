import random

import numpy as np
import torch

from stepline.workers.cuda.device import Cpu, Gpu
from stepline.workers.engine.row_queues import RowQueues


def test_rows_leave_each_queue_in_order_and_pages_are_used_again(device):
    draw, expected = random.Random(0), [[] for _ in range(5)]
    queues = RowQueues(5, 8, Cpu() if device == "cpu" else Gpu())
    for turn in range(600):
        requests = np.array(draw.sample(range(5), draw.randint(1, 5)))
        if (action := draw.random()) < 0.45:
            counts = np.array([draw.choice([1, 7, 64, 150]) for _ in requests])
            values = torch.arange(counts.sum()) + 1000 * turn
            queues.push(requests, counts, values.to(device).view(torch.uint8).view(-1, 8))
            for request, own in zip(requests, values.split(counts.tolist()), strict=True):
                expected[request] += own.tolist()
        elif action < 0.95:
            counts = np.array([draw.randint(0, len(expected[request])) for request in requests])
            wanted = [expected[request].pop(0) for request in requests.repeat(counts)]
            assert queues.pop(requests, counts).view(torch.int64).flatten().tolist() == wanted
        else:
            queues.clear(requests)
            for request in requests:
                expected[request].clear()
    queues.clear(np.arange(5))
    assert sorted(queues._free) == list(range(len(queues._pool) // 64)) and len(queues._pool) < 10_000
