"""Calls repeated in a CUDA graph with dependent launch, while another stream takes SMs and bandwidth."""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

import anygemm
from anygemm.bench.accuracy import as_integers
from anygemm.bench.timing import Replay, synchronize
from calls import tensors_of

CALLS_A_REPLAY = 8


class Case(NamedTuple):
    x: torch.Tensor
    function: Callable  # Of x.
    check: Callable  # Holds the result for x to the oracle.


def bits_of(tensors):
    return torch.cat([as_integers(tensor).flatten().contiguous().view(torch.uint8) for tensor in tensors])


def contender(device):
    """Gives a function that queues a random amount of work on another stream."""
    if device.type == "cpu":
        return lambda: None
    memory, matrix = (torch.ones(size, size, dtype=torch.bfloat16, device=device) for size in (8192, 2048))
    stream, draw = torch.cuda.Stream(), random.Random(0)

    def contend():
        stream.wait_stream(torch.cuda.current_stream())  # Or it would run ahead, and end early.
        with torch.cuda.stream(stream):
            for _ in range(4):
                memory[: draw.randint(1024, len(memory))].neg_()
                torch.mm(matrix[: draw.choice((256, 768, 2048))], matrix)

    return contend


def differing_calls(cases, replays):
    """How many calls lack the bits of their case's first, which is made alone and checked.

    One of our kernels writes x just before each call, and the cases take turns in the same memory. So a kernel that
    reads its input or its scratch too early finds the other case's values there.
    """

    def call(index):
        return cases[index].function(anygemm.dequantize(pairs[index], cases[index].x.dtype))

    def call_and_keep(place):
        results[place] = call(place % len(cases))

    device, pairs, expected, results = cases[0].x.device, [anygemm.quantize(case.x) for case in cases], [], {}
    with anygemm.override(pdl=False):
        for index, case in enumerate(cases):
            first = call(index)
            case.check(anygemm.dequantize(pairs[index], case.x.dtype), first)
            expected.append(bits_of(tensors_of(first)))
    with anygemm.override(pdl=True):
        replay = Replay([functools.partial(call_and_keep, place) for place in range(CALLS_A_REPLAY)], device)
    contend, differing = contender(device), torch.zeros((), dtype=torch.int64, device=device)
    for _ in range(replays):
        for tensor in tensors_of(results):
            as_integers(tensor).fill_(-1)
        contend()
        replay.run()
        for place, result in results.items():
            differing += (bits_of(tensors_of(result)) != expected[place % len(cases)]).any()
    synchronize(device)
    return int(differing)
