"""A row for each direction of each command, as a table, JSON or CSV."""

import csv
import io
import json
from typing import Any

Row = dict[str, Any]
COLUMNS = ("line", "count", "command", "direction", "target", "status", "ms", "tflops", "gb_per_s", "error")
HEADER = f"{'line':>5} {'count':>5} {'direction':10} {'ms':>10} {'TFlops':>9} {'GB/s':>9} {'status':9} command"


def table_line(row: Row) -> str:
    ms, tflops, rate = ("-" if row[key] is None else f"{row[key]:.4g}" for key in ("ms", "tflops", "gb_per_s"))
    cells = f"{row['line'] or '-':>5} {row['count']:5} {row['direction']:10} {ms:>10} {tflops:>9} {rate:>9}"
    return f"{cells} {row['status']:9} {row['command']}" + (f"\n{'':12}{row['error']}" if row["error"] else "")


def as_json(rows: list[Row]) -> str:
    return json.dumps(rows, indent=1) + "\n"


def as_csv(rows: list[Row]) -> str:
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows([COLUMNS, *([_cell(row[key]) for key in COLUMNS] for row in rows)])
    return file.getvalue()


def _cell(value: Any) -> Any:
    # A spreadsheet would evaluate such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
