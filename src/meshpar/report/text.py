"""The summary in a terminal."""

import io
import re
from collections import Counter

from rich.console import Console
from rich.table import Table
from rich.text import Text

from meshpar.report import views
from meshpar.report.summary import Summary
from meshpar.report.units import in_bytes, in_flops

_MOST_COLLECTIVES, _MOST_ARGUMENTS, _WIDTH = 10, 24, 110


def _table(title: str, header: list[str], rows: list[list[str]], most: int) -> Table:
    table = Table(title, *header, box=None, pad_edge=False)
    for column in table.columns:
        column.no_wrap = True
    for row in rows[:most]:
        table.add_row(*map(Text, row))
    if len(rows) > most:
        table.add_row(f"... and {len(rows) - most} more")
    return table


def summary(plan: Summary) -> str:
    console = Console(file=(out := io.StringIO()), width=_WIDTH, color_system=None, markup=False, highlight=False)
    mesh = plan.grid.mesh
    console.print(
        f"Plan on {' x '.join(f'{n}={s}' for n, s in zip(mesh.dim_names, mesh.shape))}. For a device and step:"
    )
    console.print(f"  sends {in_bytes(plan.bytes_sent)} in {sum(c.count for c in plan.collectives)} collectives")
    console.print(f"  holds about {in_bytes(plan.memory.peak)} at its peak")
    console.print(f"  repeats {in_flops(plan.repeated_flops)} of its {in_flops(plan.flops)} in matmuls\n")
    sent, counts = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for c in plan.collectives:
        key = (c.kind, "*".join(c.axes), c.phase, str(c._line))
        sent[key] += c.bytes_sent  # type: ignore[assignment]
        counts[key] += c.count
    rows = [[*key[:3], str(counts[key]), in_bytes(total), key[3]] for key, total in sent.most_common()]
    if rows:
        console.print(_table("Collective", ["axes", "phase", "count", "sent", "line"], rows, _MOST_COLLECTIVES), "")
    arguments = Counter(
        (
            re.sub(r"(?<=[/_])\d+(?=/)", "*", path),
            f"{t.dtype}{list(t.shape)}",
            str(t.dist_attr),
            t.dist_attr.is_annotated("dims_mapping"),
        )
        for path, t in views.completed_tensors(plan.planned).items()
    )
    ordered = sorted(arguments.items(), key=lambda row: not row[0][3])
    rows = [[path + f" x{n}" * (n > 1), shape, spec, "annotated" * given] for (path, shape, spec, given), n in ordered]
    console.print(_table("Tensor", ["shape", "spec", ""], rows, _MOST_ARGUMENTS))
    for warning in plan.warnings():
        console.print(warning)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
