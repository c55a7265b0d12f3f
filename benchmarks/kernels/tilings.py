"""Check and time other tilings of the attention kernels and the product, at Llama-2-70B's shapes. Needs a GPU.

    python -m benchmarks.kernels.tilings [decode] [prefill] [gate_up] [down] > tilings.jsonl

Each tiling compiles in a process of its own, so one that faults spoils no other. They take turns on the GPU.
"""

import dataclasses
import fcntl
import functools
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from harness.base.errors import first_line
from harness.data.lengths import openorca_lengths
from harness.kernels import reference
from harness.kernels.bench.cases import contexts
from harness.kernels.bench.timing import sustained_us
from harness.kernels.decode_attention import DecodeTiling, decode_attention, tiling_for
from harness.kernels.device import supported_gpu
from harness.kernels.matmul import MatmulTiling, matmul, matmul_swiglu
from harness.kernels.prefill_attention import PrefillTiling, plan_tiles, prefill_attention

HEADS, HIDDEN, INTERMEDIATE = (64, 8, 128), 8192, 28672
SCORE_SCALE, SCALE = 0.003, 0.03

# What is measured, the calls to time, and the error of a call's result.
Problem = tuple[dict[str, Any], list[Callable[[], Any]], Callable[[], float]]


def decode(fp8: torch.dtype, tiling: DecodeTiling, page: int = 16) -> Iterator[Problem]:
    for sequences in (1024, 128):
        lengths = contexts(sequences)
        batch = reference.random_batch(lengths, [1] * sequences, HEADS, page, torch.bfloat16, fp8, "cuda")
        out = batch.q.new_zeros((sequences, HIDDEN))
        split = dataclasses.replace(tiling, splits=tiling.splits * tiling_for(sequences * HEADS[1]).splits)
        rest = (batch.step.block_table, batch.step.lengths, out, SCORE_SCALE, SCALE, split)
        calls = [functools.partial(decode_attention, batch.q, batch.cache.clone(), *rest) for _ in range(2)]
        facts = {"rows": sequences, "page": page, "cache_bytes": sum(lengths) * 2 * HEADS[1] * HEADS[2]}
        yield facts, calls, functools.partial(attention_error, batch, out)


def prefill(fp8: torch.dtype, tiling: PrefillTiling) -> Iterator[Problem]:
    prompts = openorca_lengths(4).prompt_tokens.tolist()
    batch = reference.random_batch(prompts, prompts, HEADS, 16, torch.bfloat16, fp8, "cuda")
    step, out = batch.step, batch.q.new_zeros((len(batch.q), HIDDEN))
    tiles = torch.from_numpy(plan_tiles(step.query_starts.cpu().numpy(), 0, tiling.queries(8))).cuda()
    rest = (step.block_table, step.lengths, step.query_starts, tiles, out, SCORE_SCALE, SCALE, tiling)
    calls = [functools.partial(prefill_attention, batch.q, batch.cache, *rest)]
    yield {"rows": len(out)}, calls, functools.partial(attention_error, batch, out)


def attention_error(batch: reference.PagedBatch, out: torch.Tensor) -> float:
    rows, expected = batch.attention(1, SCORE_SCALE, SCALE)
    return reference.relative_error(out[rows], expected)


def product(fp8: torch.dtype, tiling: MatmulTiling, rows: int = 2048, *, fused: bool) -> Iterator[Problem]:
    width, depth = (2 * INTERMEDIATE, HIDDEN) if fused else (HIDDEN, INTERMEDIATE)
    x, weight = (reference.random_fp8(shape, fp8, "cuda") for shape in ((rows, depth), (width, depth)))
    scale = depth**-0.5 / 1024
    expected = reference.product(x[:16], weight, scale)
    if fused:
        call = functools.partial(matmul_swiglu, x, weight, scale, 4 * SCALE, fp8, tiling)
        expected = reference.swiglu(expected) / (4 * SCALE)
    else:
        call = functools.partial(matmul, x, weight, scale, torch.bfloat16, tiling)
    yield (
        {"rows": rows, "flops": 2 * rows * width * depth},
        [call],
        lambda: reference.relative_error(call()[:16], expected),
    )


DECODE = [(32, 1, 3), (32, 1, 2), (32, 1, 5), (16, 1, 3), (16, 1, 5), (64, 1, 3), (64, 2, 3), (64, 4, 3), (128, 4, 3)]
PRODUCT = [
    MatmulTiling(),
    MatmulTiling(flatten=False),
    MatmulTiling(stages=3),
    MatmulTiling(group=8),
    MatmulTiling(256, 128),
    MatmulTiling(128, 128, warps=4, stages=3, per_processor=2, flatten=False),
]
KERNELS: dict[str, tuple[Callable[..., Iterator[Problem]], float, list[tuple[Any, ...]]]] = {
    "decode": (
        decode,
        0.06,
        [
            *((DecodeTiling(*t),) for t in DECODE),
            (DecodeTiling(splits=2),),
            *((DecodeTiling(stages=n), 32) for n in (3, 5)),
        ],
    ),
    "gate_up": (functools.partial(product, fused=True), 0.4, [(t,) for t in PRODUCT]),
    "prefill": (
        prefill,
        0.04,
        [(PrefillTiling(*t),) for t in [(128, 64, 8, 3), (64, 64, 4, 3), (128, 32, 4, 3), (64, 32, 4, 2)]],
    ),
    "down": (functools.partial(product, fused=False), 0.4, [(t,) for t in PRODUCT[:2]]),
}


def measure(kernel: str, variant: tuple[Any, ...], turn: Path) -> None:
    problems, seconds, _ = KERNELS[kernel]
    line = {"kernel": kernel, "tiling": dataclasses.asdict(variant[0])}
    try:
        ready = list(problems(supported_gpu("this benchmark").fp8, *variant))
        for _, calls, _ in ready:
            calls[0]()
        with turn.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for facts, calls, error in ready:
                figures = {"error": round(error(), 5), "us": round(sustained_us(calls, seconds), 1)}
                print(json.dumps(line | facts | figures), flush=True)
    except Exception as failure:
        print(json.dumps(line | {"failure": first_line(failure)}), flush=True)


def main(kernels: list[str]) -> None:
    fork = multiprocessing.get_context("fork")  # before CUDA starts, so that no child imports PyTorch again
    running: list[Any] = []
    with tempfile.TemporaryDirectory() as folder:
        for kernel in kernels or KERNELS:
            for variant in KERNELS[kernel][2]:
                if len(running) >= max(1, (os.cpu_count() or 1) * 3 // 4):
                    wait([process.sentinel for process in running])
                    running = [process for process in running if process.is_alive()]
                running.append(fork.Process(target=measure, args=(kernel, variant, Path(folder, "turn"))))
                running[-1].start()
        for process in running:
            process.join()


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(KERNELS):
        sys.exit(__doc__)
    main(sys.argv[1:])
