"""`tokenrig bench kernels`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer
from rich.console import Console

from harness.base.console import make_console, print_findings
from harness.cli import options
from harness.cli.output import finish

_ROWS = (16, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)


def kernels(
    model: Annotated[str, typer.Option(help="The built-in model whose shapes to use.")] = "llama2-70b",
    rows: Annotated[
        list[int] | None,
        typer.Option(min=1, max=16384, show_default="16 to 2048", help="A step's row count. Repeatable."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.01, max=60, help="How long each timing runs.")] = 0.5,
    as_json: options.Json = False,
) -> None:
    """Check each kernel against float64, time it against stock vLLM's, and say which to switch on."""
    from harness.base.files import shipped_file

    shipped_file("models", model)
    from harness.kernels.device import supported_gpu

    gpu = supported_gpu("bench kernels")
    from harness.kernels.bench.measure import run_bench

    progress = make_console(stderr=True)
    report = run_bench(
        gpu,
        model,
        sorted(set(rows or _ROWS)),
        seconds,
        lambda m: progress.print(
            f"{m.kernel}, {m.rows} rows:", *(f"{name} {t.us:.1f} µs" for name, t in m.timings.items())
        ),
    )
    finish(report, lambda console: print_report(console, report), as_json=as_json, passed=report["passed"])


def print_report(console: Console, report: Mapping[str, Any]) -> None:
    import yaml
    from rich.table import Table

    table = Table("kernel", "rows", "floor µs", "stock µs", "Triton µs", "error", "fastest", "gain", box=None)
    for m in report["measurements"]:
        stock, ours, best = (m["timings"].get(name) for name in (m["stock"], "triton", m["winner"]))
        table.add_row(
            m["kernel"],
            str(m["rows"]),
            f"{m['floor_us']:.1f}",
            *(f"{timing['us']:.1f}" if timing else "-" for timing in (stock, ours)),
            f"{ours['error']:.4f}" if ours else "-",
            *((m["winner"], f"{stock['us'] / best['us']:.2f}x") if stock else ("-", "-")),
        )
    console.print(
        f"{report['gpu']}, random inputs in {report['model']}'s shapes. Floors use this run's ceilings: "
        f"{report['copy_tb_per_second']:.2f} TB/s and {report['best_tflops']:,} TFLOP/s."
    )
    console.print(table)
    print_findings(console, report["findings"])
    console.print("For this GPU's system file:")
    console.print(yaml.safe_dump({"engine": {"plugin": report["plugin"]}}, default_flow_style=None, sort_keys=False))
    if report["plugin"]["fusion"]:
        console.print("For Server and Interactive add `graphs: all`, or the host's launches will set the pace.")
