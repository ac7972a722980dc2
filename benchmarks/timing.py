"""Times one peer's calls, in short rounds that can alternate with other peers'."""

import itertools
import math
import statistics
from dataclasses import dataclass
from time import perf_counter


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds_per_sample: float
    min_calls: int


FULL = Effort(rounds=9, seconds_per_sample=0.03, min_calls=5)
SMOKE = Effort(rounds=2, seconds_per_sample=0.0, min_calls=1)


class Timer:
    def __init__(self, function, inputs, synchronize, effort, most_calls=math.inf):
        """A round makes no more than `most_calls` calls."""
        self.function = function
        self.inputs = itertools.cycle(inputs)
        self.synchronize = synchronize
        self.effort = effort
        self.most_calls = most_calls
        self.latencies = []
        self.host_times = []
        self.back_to_back_times = []

    def run_round(self):
        # Discarded: the caches still hold the previous peer's code and data.
        self._time_calls(1)

        deadline = perf_counter() + self.effort.seconds_per_sample
        latencies = []
        while len(latencies) < self.effort.min_calls or perf_counter() < deadline:
            host_time, latency = self._time_calls(1)
            self.host_times.append(host_time)
            latencies.append(latency)
            # As many again follow back to back.
            if 1 + 2 * (len(latencies) + 1) > self.most_calls:
                break
        self.latencies.append(latencies)
        self.back_to_back_times.append(self._time_calls(len(latencies))[1])

    def _time_calls(self, count):
        """Seconds per call until the last of `count` calls has returned, and until a synchronize has too."""
        function, synchronize = self.function, self.synchronize
        inputs = list(itertools.islice(self.inputs, count))
        start = perf_counter()
        for x in inputs:
            function(x)
        returned = perf_counter()
        synchronize()
        return (returned - start) / count, (perf_counter() - start) / count

    def summary(self):
        """The medians, and each round's figure, whose spread shows the noise."""
        return {
            "latency_us": 1e6 * statistics.median(itertools.chain(*self.latencies)),
            "back_to_back_us": 1e6 * statistics.median(self.back_to_back_times),
            "host_us": 1e6 * statistics.median(self.host_times),
            "latency_us_by_round": [1e6 * statistics.median(latencies) for latencies in self.latencies],
            "back_to_back_us_by_round": [1e6 * seconds for seconds in self.back_to_back_times],
        }


def run_rounds(timers, effort):
    """The peers take turns, so that a slow spell of the host reaches them all."""
    for _ in range(effort.rounds):
        for timer in timers:
            timer.run_round()
