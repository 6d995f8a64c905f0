// Moving among elements that are laid out in lines, in a panel that scrolls.

/** Where an arrow key, Home or End leads, or null for another key. */
function stepAmong(elements, index, key) {
  const plain = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: elements.length - 1 };
  if (key in plain) return clamp(plain[key], 0, elements.length - 1);
  const direction = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (!direction) return null;
  const box = (at) => elements[at].getClientRects()[0] ?? elements[at].getBoundingClientRect();
  const from = box(index);
  let best = index;
  let line = null;
  let nearest = Infinity;
  for (let at = index + direction; elements[at]; at += direction) {
    const { top, left } = box(at);
    if (Math.abs(top - from.top) < 4) continue;
    line ??= top;
    if (Math.abs(top - line) >= 4) break;
    if (Math.abs(left - from.left) < nearest) [best, nearest] = [at, Math.abs(left - from.left)];
  }
  return best;
}

/** Scroll a panel to its child. scrollIntoView would also move the notebook around the page. */
function reveal(panel, child) {
  const outer = panel.getBoundingClientRect();
  const inner = child.getBoundingClientRect();
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    panel.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
  }
}
