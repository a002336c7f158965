"""Side-by-side timing: the contenders take turns, so that drift in the machine's speed hits all alike."""

import statistics
import time


def ratios(contenders, rounds):
    """Each contender's time over the first one's, as the median of the rounds, and the first one's seconds."""
    for job in contenders * 2:
        job()
    times = [[] for _ in contenders]
    for turn in range(rounds):
        order = list(zip(contenders, times, strict=True))
        for job, samples in order if turn % 2 else reversed(order):
            start = time.perf_counter()
            job()
            samples.append(time.perf_counter() - start)
    over_first = [statistics.median(a / b for a, b in zip(samples, times[0], strict=True)) for samples in times[1:]]
    return over_first, statistics.median(times[0])
