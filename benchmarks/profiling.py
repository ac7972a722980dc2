"""What ran on the device, from torch.profiler. It slows every later launch in its process."""

import re
import time
from collections import defaultdict

import torch

LAUNCHES = 5
# The profiler drops events that seem to lie outside its window, and the device's clock is not quite the host's.
MARGIN_SECONDS = 0.02
# These would fill the room for a name, and tell no two kernels apart.
PREFIXES = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


def device_events(launch, device):
    """The device's events over `LAUNCHES` launches, in start order."""
    device.synchronize()
    with torch.profiler.profile(activities=[device.profiler_activity], acc_events=True) as profile:
        time.sleep(MARGIN_SECONDS)
        for _ in range(LAUNCHES):
            launch()
            device.synchronize()
        time.sleep(MARGIN_SECONDS)
    events = [each for each in profile.events() if each.device_type == device.event_type]
    return sorted((each for each in events if not each.is_user_annotation), key=lambda each: each.time_range.start)


def kernels(launch, device):
    """Each kernel's count and total time in the average launch, the longest first."""
    times = defaultdict(list)
    for event in device_events(launch, device):
        times[PREFIXES.sub("", event.name)].append(event.time_range.elapsed_us())
    found = [{"name": name, "count": len(each) / LAUNCHES, "us": sum(each) / LAUNCHES} for name, each in times.items()]
    return sorted(found, key=lambda kernel: -kernel["us"])
