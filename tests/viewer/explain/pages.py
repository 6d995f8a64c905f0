"""Using the explain page as a person would."""

HOSTILE = ["</script><b>", "<!--", "[red]", "<img/src=//x/onerror=alert(1)>"]
LAPTOP, PHONE = {"width": 1366, "height": 657}, {"width": 390, "height": 664}

# Each framed region as "matrix head top left height width", in cells, from the page's layout.
# The reshaped drawing of a split only repeats its heads' frames.
FRAMED = """kind => [...document.querySelectorAll(`figure:not(.reshaped) ${kind}`)]
.map((box) => {
    const { name, head } = box.closest("figure").dataset;
    const canvas = box.parentNode.querySelector("canvas");
    if (!canvas) return `${name} ${Math.round(box.offsetTop / box.offsetHeight)}`;
    const all = canvas.getBoundingClientRect(), own = box.getBoundingClientRect();
    const down = canvas.height / all.height, across = canvas.width / all.width;
    const cells = [(own.top - all.top) * down, (own.left - all.left) * across,
                   own.height * down, own.width * across];
    return [name, head, ...cells.map(Math.round)].join(" ");
})"""


def go(page, step):
    page.locator(f'nav span:text-matches(" {step}$")').dispatch_event("click")


def step_shown(page):
    return page.text_content("#name").split()[1]


def centre(page, trace, name, head, row, column, transposed=False):
    """Where a cell of an array is on the screen."""
    cells = page.locator(f'figure[data-name="{name}"][data-head="{head}"] .cells').first
    box, shape = cells.bounding_box(), trace[name].shape
    rows, columns = shape[-2:] if len(shape) > 1 else (*shape, 1)
    down, across = (row + 0.5) / rows, (column + 0.5) / columns
    if transposed:
        down, across = across, down
    return box["x"] + across * box["width"], box["y"] + down * box["height"]
