import random

import torch

from actors.engines.kv_cache import Context, PrefixCache, as_tokens


def test_the_cache_finds_the_longest_prefix_and_keeps_its_budget():
    rng, cache = random.Random(0), PrefixCache(budget=2000)
    for _ in range(2000):
        ids = rng.choices([0, 1, 0xD800, 250_000], k=rng.randint(1, 6))
        lengths = (
            n for n in range(len(ids) + 1) for known in cache.buffers if known.startswith(as_tokens(ids[:n]))
        )
        expected = max(lengths, default=0)
        known = cache.longest(as_tokens(ids))
        assert ([] if known is None else known[:, 0].tolist()) == ids[:expected]
        cache.add(ids, Context(torch.tensor(ids)[:, None], len(ids)))
        assert cache.size == sum(buffer.nbytes for buffer in cache.buffers.values()) <= 2000
        assert cache.order == sorted(cache.buffers)
