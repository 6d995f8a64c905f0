// RoPE's rotation of one pair of features, drawn as a point before and after.

const ROTATION_SIZE = [144, 168];
const RADIUS = 40;

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

class Rotation {
  constructor(input, head) {
    Object.assign(this, { input, head });
  }

  extent(side) {
    return ROTATION_SIZE[side];
  }

  draw() {
    this.node = element("div", { class: "rotation", role: "img" });
    this.node.style.width = `${ROTATION_SIZE[1]}px`;
    return this.node;
  }

  /** The pair behind a cell of the result. With none, the first pair that turns. */
  showPairOf(made) {
    const sample = cell(this.input, this.head, Math.min(1, trace.queries.labels.length - 1), 0);
    const own = made?.head === this.head && rotatedPair(this.input, made);
    const { a, b, angle } = own || rotatedPair(this.input, sample);
    const from = Math.atan2(valueAt(b), valueAt(a)),
      turn = valueAt(angle) % (2 * Math.PI);
    const at = (direction, radius) => [radius * Math.cos(direction), -radius * Math.sin(direction)];
    const arrow = (kind, direction) => {
      const [x, y] = at(direction, RADIUS);
      return svg(
        "g",
        { class: kind },
        svg("line", { x2: x, y2: y }),
        svg("circle", { cx: x, cy: y, r: 4 }),
      );
    };
    const arc = `M ${at(from, 16)} A 16 16 0 ${+(turn > Math.PI)} 0 ${at(from + turn, 16)}`;
    const lines = [`position ${a.i}, pair ${angle.j}`, `turns ${written(valueAt(angle))} rad`];
    this.node.setAttribute("aria-label", lines.join(" "));
    this.node.replaceChildren(
      ...lines.map((line) => element("div", {}, line)),
      svg(
        "svg",
        { viewBox: "-46 -58 168 104", width: 168, height: 104 },
        svg("path", { class: "axes", d: "M -46 0 H 46 M 0 -46 V 46" }),
        svg("circle", { class: "axes", r: RADIUS }),
        svg("text", { x: 49, y: 4 }, `feature ${a.j}`),
        svg("text", { x: 4, y: -46 }, `feature ${b.j}`),
        svg("path", { class: "arc", d: arc }),
        arrow("before", from),
        arrow("after", from + turn),
      ),
      element("div", {}, "○ before ", element("span", { class: "after" }, "● after")),
    );
  }
}
