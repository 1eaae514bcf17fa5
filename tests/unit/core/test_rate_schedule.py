import bisect
import math
import random

import pytest

from curator_exec._worker.rate_limit import PermitRequest, RateSchedule


@pytest.mark.parametrize("rate", [1, 2, 4.5, 5, 10, 37, 400])
@pytest.mark.parametrize("workers", [1, 3, 8])
def test_a_growing_and_shrinking_pool_keeps_to_the_rate_and_reaches_it(rate, workers):
    """Workers come and go, ask at uneven times with unequal demands, and start each call as late as they may."""
    noise, schedule, seconds = random.Random(workers), RateSchedule(rate), 40
    asks = [noise.randint(1, 3) * math.ceil(rate / 5) for _ in range(workers)]
    starts, served, last, now = [], set(), [0.0] * workers, 0.0
    while (now := now + noise.uniform(0, 0.1 / workers)) < seconds:
        worker = noise.randrange(workers)
        present = worker == 0 or worker < now < seconds - worker
        request = PermitRequest(asks[worker], 0.12, is_stalled=last[worker] <= now)
        grant = schedule.grant(request if present else PermitRequest(0, 0, is_stalled=False), now)
        last[worker] = max([last[worker], *grant.start_times])
        starts += (at + noise.choice([0, grant.leeway_s * 0.99]) for at in grant.start_times)
        served.update([worker][: len(grant.start_times)])
    starts.sort()
    assert max(bisect.bisect(starts, at + 1) - n for n, at in enumerate(starts)) <= 1.2 * rate
    assert len(starts) >= 0.92 * rate * seconds
    assert len(served) == workers
