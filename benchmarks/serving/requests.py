"""1,000 BERT requests of changing size through given and automatic buckets, beside the same buckets by hand."""

import bisect
import itertools
import random
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.accuracy import TOLERANCES, relative_error
from benchmarks.serving.costs import broken_down
from benchmarks.workloads import frozen

SIZES = {"batch": (1, 2, 4, 8, 16), "seq": (32, 64, 128, 256)}
LARGEST = {name: sizes[-1:] for name, sizes in SIZES.items()}
ROUNDS = 2
AUTO = 'graphreplay, "auto"'


def make_requests(count, device):
    """Small ones are the most common."""
    sizes = random.Random(0)
    shapes = [(round(2 ** sizes.uniform(0, 4)), round(2 ** sizes.uniform(3, 8))) for _ in range(count)]
    ids = [torch.randint(0, 30000, shape, device=device) for shape in shapes]
    return [(each, torch.ones_like(each)) for each in ids]


def by_hand(encode, example):
    graphs, pool, stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    for shape in sorted(itertools.product(*SIZES.values()), key=lambda shape: -shape[0] * shape[1]):
        inputs, graph = [each.new_ones(shape) for each in example], torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            encode(*inputs)
        with torch.cuda.graph(graph, pool, stream):
            graphs[shape] = graph, inputs, encode(*inputs)

    def call(*request):
        rows, length = shape = request[0].shape
        graph, inputs, result = graphs[
            tuple(s[bisect.bisect_left(s, n)] for s, n in zip(SIZES.values(), shape, strict=True))
        ]
        for static, given in zip(inputs, request, strict=True):
            static.zero_()[:rows, :length] = given
        graph.replay()
        return result[:rows, :length].clone()

    return call


def bucketed(encode, example, sizes, backend):
    buckets = gr.Buckets(sizes, {"ids": "batch seq", "mask": "batch seq"}, "batch seq _")
    fast = gr.graphed(encode, buckets=buckets, backend=backend)
    gr.precapture(fast, [example])
    return fast


def automatic(encode, backend):
    """It captures as the requests come."""
    return gr.graphed(encode, buckets="auto", backend=backend)


def started(device, start, *arguments):
    """What `start` returns, its seconds, and the MiB that it leaves reserved."""
    device.empty_cache()
    reserved, begun = device.reserved_mib(), perf_counter()
    call = start(*arguments)
    device.synchronize()
    seconds = perf_counter() - begun
    device.empty_cache()
    return call, seconds, device.reserved_mib() - reserved


def microseconds_per_request(call, requests, device):
    start = perf_counter()
    for request in requests:
        call(*request)
    device.synchronize()
    return 1e6 * (perf_counter() - start) / len(requests)


def run(name, device, shows_costs=False):
    from transformers import BertConfig, BertModel

    on_gpu = name == "cuda"
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = frozen(BertModel(BertConfig(**({} if on_gpu else small))), name)
    requests = make_requests(1000 if on_gpu else 120, name)

    def encode(ids, mask):
        return model(ids, attention_mask=mask).last_hidden_state

    # The first start also pays for the capture stream's cuBLAS workspace, which stays.
    arguments = encode, requests[0], LARGEST, device.graphreplay_backend
    gr.release(started(device, bucketed, *arguments)[0])
    largest, _, largest_mib = started(device, bucketed, *arguments)
    gr.release(largest)
    with broken_down("precapture", shows_costs):
        peers = {"graphreplay": started(device, bucketed, encode, requests[0], SIZES, device.graphreplay_backend)}
    peers[AUTO] = started(device, automatic, encode, device.graphreplay_backend)
    if on_gpu:
        # Its start is the shorter for the plans that graphreplay's has left in the libraries.
        peers["by hand"] = started(device, by_hand, encode, requests[0])
    # The first pass holds graphreplay's checks of the padding, each with a plain call.
    first = {}
    for peer, (call, _, _) in peers.items():
        with broken_down(f"The first pass of {peer}", shows_costs and peer != "by hand"):
            first[peer] = microseconds_per_request(call, requests, device)
    # Sizes that "auto" chose late in the first pass are captured and checked in this one.
    second = microseconds_per_request(peers[AUTO][0], requests, device)
    rounds = [
        {peer: microseconds_per_request(call, requests, device) for peer, (call, _, _) in peers.items()}
        for _ in range(ROUNDS)
    ]
    later = {peer: min(each[peer] for each in rounds) for peer in peers}
    # Libraries can take long to plan for each shape that they meet, so eager gets a sample, and two passes over it.
    sample, worst = requests[::25], 0.0
    expected = [encode(*request) for request in sample]

    print(table.line(["peer", "first pass us", "later passes us", "start s", "held MiB", "largest error"]))
    print(table.line(["---", *["--:"] * 5]))
    print(table.line(["eager", "", f"{microseconds_per_request(encode, sample, device):,.0f}", "", "", ""]), flush=True)
    given, learned = (gr.report(peers[peer][0]) for peer in ("graphreplay", AUTO))
    for peer, (call, seconds, mib) in peers.items():
        error = max(relative_error(call(*request), want) for request, want in zip(sample, expected, strict=True))
        worst, mib = max(worst, error), learned.bytes_held / 2**20 if peer == AUTO else mib
        times = f"{first[peer]:,.0f}", f"{later[peer]:,.0f}", f"{seconds:.1f}"
        print(table.line([peer, *times, f"{mib:.0f}", f"{error:.0e}"]))
    print(f"\n{str(given).splitlines()[0]}\nThe largest bucket alone holds {largest_mib:.0f} MiB.")
    print(f"The first pass takes {first['graphreplay'] / later['graphreplay']:.2f} times as long as a later one.")
    print(f'\nWith "auto": {str(learned).splitlines()[0]}', *learned.buckets, sep="\n")
    ratio = later[AUTO] / later["graphreplay"]
    print(f"Its second pass takes {second:,.0f} us, and later ones {ratio:.2f} times as long as with given buckets.")
    for reason in (*given.reasons, *learned.reasons):
        print(reason)
    is_replayed = not (given.eager_calls or learned.reasons) and learned.replays > 10 * learned.eager_calls
    return worst <= TOLERANCES[model.dtype] and is_replayed
