"""Many sizes against SDPA, to find cliffs and the regions where SDPA wins."""

from functools import partial

from benchmarks.jobs import Job, Plan, Record
from benchmarks.kernels import against_sdpa
from benchmarks.rows import Row

LENGTHS = 1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 33, 64, 65, 100, 129, 256, 257, 500, 1023, 2049, 4097
LONGEST = 8191, 16384
HEAD_SIZES = 16, 17, 24, 31, 32, 40, 48, 63, 64, 65, 80, 96, 127, 128, 129, 160, 192, 255, 256
QUERIES = 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 32

PANELS = {  # the swept size: what stays fixed
    "Sequence length": "Head size 64; 8 heads, 2 above 2,048 tokens",
    "Head size": "8 heads, 1,024 tokens",
    "Query count": "8,192 cached keys, head size 128",
}
SERIES = {  # row: its panel and its label
    "lengths": ("Sequence length", "no mask"),
    "causal-lengths": ("Sequence length", "causal"),
    "head-sizes": ("Head size", "no mask"),
    "queries": ("Query count", "8 heads"),
    "grouped-queries": ("Query count", "GQA, 32 query and 8 KV heads"),
}


def sweep(plan: Plan) -> list[Job]:
    points: list[tuple[int, Row]] = []
    for name, pattern in ("lengths", None), ("causal-lengths", "causal"):
        for n in sorted({plan.tokens(n) for n in (*LENGTHS, *LONGEST)}):
            heads = 8 if n < 2048 else 2  # fewer, to keep the run short
            points.append((n, Row(name, 1, heads, n, n, 64, pattern=pattern)))
    tokens, cached = plan.tokens(1024), max(plan.tokens(8192), 2 * max(QUERIES))
    points += [(size, Row("head-sizes", 1, 8, tokens, tokens, size)) for size in HEAD_SIZES]
    for name, group in ("queries", 1), ("grouped-queries", 4):
        points += [(n, Row(name, 1, 8 * group, n, cached, 128, group=group)) for n in QUERIES]
    return [Job(row.name, partial(_point, at, row, plan), str(at)) for at, row in points]


def _point(at: int, row: Row, plan: Plan) -> Record:
    return {"at": at, "inputs": row.describe(), **against_sdpa(row, plan)}
