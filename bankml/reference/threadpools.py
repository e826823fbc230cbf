"""ggml's threads: one lasting pool for each count, which every graph and llama.cpp context shares.

Given no pool, a ggml built without OpenMP starts threads for every graph, on the CPUs of their caller.
"""

import threading

from bankml.reference.library import load

computing = threading.RLock()  # a pool runs one graph at a time
_pools: dict[int, int] = {}


def threadpool(threads: int) -> int:
    """At ggml's defaults, as llama-bench makes it."""
    with computing:
        if threads not in _pools:
            ggml = load()
            _pools[threads] = ggml.threadpool_new(ggml.threadpool_params_default(threads))
        return _pools[threads]


def pause_threadpools() -> None:
    """Until their next graph. Without OpenMP, idle workers would spin for a tenth of a second or more."""
    with computing:
        for pool in _pools.values():
            load().threadpool_pause(pool)
