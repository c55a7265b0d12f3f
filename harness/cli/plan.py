"""`tokenrig plan`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from harness.base.errors import InputError
from harness.cli import options
from harness.cli.output import finish

if TYPE_CHECKING:
    from harness.planning.traffic import Traffic

_MAX_GPUS = 1024
_MAX_TOKENS = 10_000_000

Shape = Annotated[
    str, typer.Option("--model", metavar="NAME|FILE", help="A built-in model, a config.json, or a folder with one.")
]


class DtypeName(StrEnum):
    fp16 = "fp16"
    fp8 = "fp8"
    int4 = "int4"


class KvDtypeName(StrEnum):
    fp16 = "fp16"
    fp8 = "fp8"


def plan(
    model: Shape = "llama2-70b",
    gpu: Annotated[str, typer.Option(metavar="NAME|FILE", help="A built-in GPU or a datasheet.")] = "mi300x",
    gpus: Annotated[int, typer.Option(min=1, max=_MAX_GPUS, help="How many.")] = 1,
    dtype: Annotated[
        DtypeName | None, typer.Option(case_sensitive=False, help="Of the weights; fp8 where the GPU has it.")
    ] = None,
    kv_dtype: Annotated[
        KvDtypeName | None, typer.Option(case_sensitive=False, help="Of the KV cache; fp8 with fp8 weights.")
    ] = None,
    tensor_parallel: Annotated[int | None, typer.Option(help="GPUs a replica, in place of the best.")] = None,
    gpu_memory_utilization: Annotated[float | None, typer.Option(show_default="0.96", help="As in vLLM.")] = None,
    lengths: Annotated[
        Path | None, typer.Option(help="A CSV of prompt_tokens and generated_tokens, in place of OpenORCA's.")
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, max=_MAX_TOKENS, help="Of every prompt.")] = None,
    answer_tokens: Annotated[int | None, typer.Option(min=2, max=_MAX_TOKENS, help="Of every answer.")] = None,
    collectives: Annotated[Path | None, typer.Option(help="What `bench collectives` measured.")] = None,
    round_name: options.Round = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE|DIR", help="Write the plan as a system file. Never overwritten.")
    ] = None,
    simulated: Annotated[bool, typer.Option("--simulated", help="With --out: a simulation of the machine.")] = False,
    as_json: options.Json = False,
) -> None:
    """Work out memory, batch sizes and ceilings, with no GPU and no weights."""
    from harness.planning.capacity import plan_machine
    from harness.planning.collectives import read_collectives
    from harness.planning.display import print_machine_plan
    from harness.planning.gpu import load_gpu
    from harness.planning.layout import DEFAULT_MEMORY_UTILIZATION, Layout
    from harness.planning.shape import Dtype, KvDtype, load_shape
    from harness.planning.system_file import system_settings, write_system
    from harness.rules.rounds import DEFAULT_ROUND, load_round

    utilization = DEFAULT_MEMORY_UTILIZATION if gpu_memory_utilization is None else gpu_memory_utilization
    if not 0 < utilization <= 1:
        raise InputError(f"--gpu-memory-utilization is {utilization:g}; it must be above 0 and at most 1.")
    if simulated and out is None:
        raise InputError("--simulated says what kind of system file to write, so it needs --out.")
    sheet, rules = load_gpu(gpu), load_round(round_name or DEFAULT_ROUND)
    weights: Dtype = dtype.value if dtype else "fp8" if sheet.fp8_tflops else "fp16"
    cache: KvDtype = kv_dtype.value if kv_dtype else "fp8" if weights == "fp8" else "fp16"
    machine = plan_machine(
        model,
        Layout(load_shape(model), sheet, weights, cache, memory_utilization=utilization),
        gpus,
        _traffic(lengths, prompt_tokens, answer_tokens, rules.sample_count),
        rules,
        tensor_parallel,
        read_collectives(collectives) if collectives else None,
    )
    written = None
    if out is not None and machine.chosen.fits:
        written = write_system(system_settings(machine, gpu, simulated=simulated), out).absolute()

    def show(console: Console) -> None:
        print_machine_plan(console, machine)
        if out is not None:
            console.print(f"\nSystem file: {written or 'none was written'}")

    finish({**machine.describe(), "system_file": written}, show, as_json=as_json, passed=machine.chosen.fits)


def _traffic(lengths: Path | None, prompt_tokens: int | None, answer_tokens: int | None, rows: int) -> "Traffic":
    from harness.data.lengths import openorca_lengths, read_lengths
    from harness.planning.traffic import Traffic

    table = read_lengths(lengths.expanduser()) if lengths else openorca_lengths(rows)
    return Traffic.of(
        [prompt_tokens] * len(table) if prompt_tokens else table.prompt_tokens,
        [answer_tokens] * len(table) if answer_tokens else table.answer_tokens,
    )
