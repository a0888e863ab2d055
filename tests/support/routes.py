"""Asks which kernels a call launches, so that a test can show that its shapes reach the kernel that it is about."""

import kvsieve
from kvsieve import Card

H100 = Card()
A100 = Card(80, 108, 163 * 1024)
H20 = Card(90, 78)
CARDS = [H100, A100, H20, Card(90, 114), Card(89, 24, 99 * 1024), Card(100, 148), Card(120, 200, 99 * 1024)]


def kernels(call, card=H100, **sizes):
    """Their names, without "_kernel"."""
    return [launch.kernel.removesuffix("_kernel") for launch in kvsieve.route(call, card=card, **sizes)]


def first_choices(call, card=H100, **sizes):
    return kvsieve.route(call, card=card, **sizes)[0].choices


def topk_kernels(batch, k, card=H100, **sizes):
    """Those of index_topk on a paged batch."""
    if batch.q_indptr is not None:
        sizes["requests"] = len(batch.q_indptr) - 1
    return kernels("index_topk", card, rows=len(batch.q), keys=batch.table_keys, k=k, **sizes)
