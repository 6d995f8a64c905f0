"""Heads or passages as a file for a spreadsheet."""

import csv
import io
from typing import Any

from headwise.heads.recording.table import Row


def to_csv(records: list[Row]) -> str:
    columns = [name for name in records[0] if name != "id"]  # a spreadsheet takes 7.10 for 7.1
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(columns)
    writer.writerows([_cell(record[name]) for name in columns] for record in records)
    return stream.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return " ".join(item["id"] if isinstance(item, dict) else item for item in value)
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value
