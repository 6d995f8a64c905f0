"""Every step of a trace, for the terminal."""

from rich.text import Text

from headwise.tutorial.render.grid import SKIPPED, Axis, Grid, pick, short
from headwise.tutorial.render.screen import GAP, Screen
from headwise.tutorial.steps import costs, formulas, terms
from headwise.tutorial.steps.computation import Step
from headwise.tutorial.steps.record import TraceRecord

MAX_HEADS = 4
MAX_WORDS = 40
ROUTE = "x", "q", "q_heads", "weights", "z_heads", "concat", "output"


def narrate(
    record: TraceRecord, width: int = 80, head: int | None = None, cli: bool = False
) -> Screen:
    """Every step, or one `head` of those that have heads. `cli` adds hints about flags."""
    screen, setting = Screen(width), record.setting
    introduce(screen, record)
    abridged, defined = False, terms.by_step(record)
    for number, step in enumerate(record.steps.values(), 1):
        screen.gap()
        shape = f"({', '.join(step.axes)}) = {step.shape}"
        screen.add(Text.assemble((f"{number}. {step.name}", "bold"), "  ", shape), indent=0)
        screen.say(step.formula, "italic")
        screen.say(step.sentence)
        for term in defined[step.name]:
            screen.say(f"{term.name}: {term.meaning}", "dim", indent=4)
        if step.values.ndim == 1:
            abridged |= _show_list(screen, step)
        else:
            abridged |= _show_matrices(screen, record, step, head)

    screen.heading("In short")
    screen.say(" -> ".join(f"{name} {record.steps[name].shape}" for name in ROUTE))
    if abridged:
        screen.heading("Abridged")
        screen.say(f"{SKIPPED} marks what did not fit. Every number was computed all the same.")
        if cli:
            screen.say("--json gives them all, --head H shows one head, and --html FILE more.")
    say_checks(screen, record)
    if cli:
        screen.heading("Go further: add to this command")
        _hint(screen, record)
    screen.heading("What this layer costs")
    screen.table(costs.describe(setting), "<><")
    return screen


def introduce(screen: Screen, record: TraceRecord) -> None:
    setting = record.setting
    screen.heading(formulas.title(setting))
    screen.say(formulas.sizes(setting))
    for note in setting.notes:
        screen.say(note)
    if setting.lead:
        screen.say("The numbers shown are those of the first batch entry.")


def say_checks(screen: Screen, record: TraceRecord) -> None:
    if checks := record.checks():
        screen.heading("Checked")
        for sentence in checks:
            screen.say(sentence)


def _show_list(screen: Screen, step: Step) -> bool:
    """Tokens or ids, each under its position."""
    picks, items = pick(len(step.values), MAX_WORDS), step.values.tolist()
    words = [Text(short(str(item).strip() or repr(item), 40)) for item in items]
    gap = [Text(), Text(SKIPPED, "dim")]
    screen.blocks(*(gap if i is None else [Text(str(i), "dim"), words[i]] for i in picks))
    return None in picks


def _show_matrices(screen: Screen, record: TraceRecord, step: Step, only: int | None) -> bool:
    values, p = record.first(step.name), record.setting.p
    owner = "kv head" if any(axis.startswith("kv_") for axis in step.axes) else "head"
    rows, columns = (
        Axis(record.labels(axis), record.head_size(axis), owner) for axis in step.axes[-2:]
    )
    if values.ndim == 2:
        grids = [Grid(values, rows, columns)]
        if record.done.steps[step.name].operation == "project":
            part, w, bias = formulas.matrix_of(step.name, p)
            inputs = Axis(head_size=p.d_value if part == "o" else None)
            grids[0].title = step.name
            grids.insert(0, Grid(w, inputs, columns, f"W_{part} {w.shape}"))
            if bias is not None:
                grids.insert(1, Grid(bias[None], Axis([""]), columns, f"b_{part} {bias.shape}"))
        screen.grids(*grids)
        return any(grid.abridged for grid in grids)

    heads = len(values)
    shown = range(heads if heads <= MAX_HEADS else 2)
    if only is not None:
        own = only // (p.n_heads // heads)
        shown = range(own, own + 1)
    grids = [
        Grid(values[h], rows, columns, f"{owner} {h}", h, mark_largest=step.name == "weights")
        for h in shown
    ]
    in_pairs = len(grids) > 1 and values.shape[-1] > 16  # these are abridged anyway
    room = (screen.room - GAP) // 2 if in_pairs else screen.room
    screen.blocks(*(grid.block(room) for grid in grids))
    if missing := only is None and len(shown) < heads:
        screen.say(f"{SKIPPED} and {owner}s {len(shown)} to {heads - 1}", "dim")
    return missing or any(grid.abridged for grid in grids)


def _hint(screen: Screen, record: TraceRecord) -> None:
    labels = record.setting.x.labels
    position = min(1, len(labels) - 1)
    word = labels[position]
    plain = word.isascii() and word.isalnum() and len(word) < 12
    hints = [
        (f"--follow {word if plain else f'@{position}'} --head 0", "one query, number by number"),
        ("--why list", "common questions, answered by computing"),
        ("--html steps.html", "a page where each number shows what made it"),
    ]
    if record.setting.origin is None:
        hints.append(("--model distilbert/distilgpt2", "the same inside a trained model"))
    screen.table(hints, "<<")
