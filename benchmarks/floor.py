"""A workload's floor: the kernel time of its critical path, which no reordering of these kernels can beat."""

import itertools
import statistics

from benchmarks.profiling import LAUNCHES, device_events
from graphreplay.function.wrapper import engine_of
from graphreplay.passes.dependencies import critical_path, predecessors
from graphreplay.passes.footprints import footprints_of


def complete_launches(events, nodes):
    if len(events) == LAUNCHES * nodes:
        return [events[start : start + nodes] for start in range(0, len(events), nodes)]
    # Some were lost or added. The events of one launch share its id.
    launches = [list(group) for _, group in itertools.groupby(events, key=lambda each: each.id)]
    return [launch for launch in launches if len(launch) == nodes]


def durations(launch):
    """A kernel may start early and wait for the one before it. That wait is not its own work."""
    found, busy_until = [], launch[0].time_range.start
    for event in launch:
        found.append(max(0.0, event.time_range.end - max(event.time_range.start, busy_until)))
        busy_until = max(busy_until, event.time_range.end)
    return found


def floor_of(footprints, nodes, events):
    launches = complete_launches(events, nodes)
    if not launches:
        return {"unmeasured": f"the profiler saw {len(events)} events in {LAUNCHES} launches of {nodes} nodes"}
    if [node for footprint in footprints for node in footprint.nodes] != list(range(nodes)):
        return {"unmeasured": "the graph's nodes could not be matched with its ops"}
    node_costs = [statistics.median(each) for each in zip(*map(durations, launches), strict=True)]
    costs = [sum(node_costs[node] for node in footprint.nodes) for footprint in footprints]
    path = critical_path(predecessors(footprints), costs)
    return {
        "nodes": nodes,
        "kernels_us": sum(costs),
        "critical_nodes": sum(len(footprints[index].nodes) for index in path),
        "critical_path_us": sum(costs[index] for index in path),
    }


def measure(chain, device):
    """`chain` is a graphed function whose one graph was not rewired, so its nodes run in their own order."""
    ((_, graph),) = engine_of(chain).table.graphs()
    executable = graph.executable
    # Launching the bare graph leaves out the copies around it.
    events = device_events(lambda: executable.launch(executable.current_stream()), device)
    return floor_of(footprints_of(executable.program.body), executable.nodes, events)
