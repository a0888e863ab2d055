"""Decode batches whose requests share leading pages."""

import random

import torch

import kvsieve
from support.inputs import log_uniform, make_batch

K = 1024


def family(count, shared, own):
    """Requests of (length, parent, shared keys) with a common prefix. A parent is counted back from its child."""
    owns = own if isinstance(own, list) else [own] * count
    return [(shared + owns[i], min(i, 1), shared) for i in range(count)]


def strangers(*lengths):
    return [(length, 0, 0) for length in lengths]


def random_forest(seed, most_requests, longest):
    """Most requests branch off one of the few before them, at any depth."""
    rng, requests = random.Random(seed), []
    for index in range(log_uniform(rng, most_requests - 8) + 8):
        back = rng.randint(1, min(index, 3)) if index and rng.random() < 0.9 else 0
        shared = int(requests[-back][0] * rng.random() ** 0.1) if back else 0
        own = log_uniform(rng, longest // 8) if back else rng.randint(0, longest)
        requests.append((min(shared + own, longest), back, shared))
    return requests


def make_shared_batch(device, requests, shuffled=True, seed=0, **keywords):
    """Every table entry is valid, and a request has the page of its last shared key in common too."""
    page_size = keywords.get("page_size", 64)
    lengths = [length for length, _, _ in requests]
    batch = make_batch(device, lengths, shared_pages=(1 << 17) // page_size, seed=seed, **keywords)
    for row, (_, back, shared) in enumerate(requests):
        if back:
            pages = -(-shared // page_size)
            batch.block_table[row, :pages] = batch.block_table[row - back, :pages]
    if not shuffled:
        return batch
    order = torch.tensor(random.Random(seed).sample(range(len(requests)), len(requests)), device=device)
    return batch.replace(seq_lens=batch.seq_lens[order], block_table=batch.block_table[order])


def find_groups(batch, function=kvsieve.find_prefix_groups, **keywords):
    return function(batch.seq_lens, batch.block_table, batch.page_size, table_rows=batch.table_rows, **keywords)
