// What every page shares: its data, its theme and its colours.

const TYPED_ARRAYS = {
  float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array,
};
const HEAD_COLOURS = 8;

const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

/** Read what page.to_json wrote. A NumPy array becomes {shape, values}, flat in row-major order. */
function parseData(text) {
  return JSON.parse(text, (_, item) => {
    if (!item?.$array) return item;
    const raw = atob(item.base64);
    const bytes = new Uint8Array(raw.length);
    for (let i = 0; i < raw.length; i++) bytes[i] = raw.charCodeAt(i);
    return { shape: item.shape, values: new TYPED_ARRAYS[item.$array](bytes.buffer) };
  });
}

function pageData() {
  return parseData(byId("page-data").textContent);
}

/** An element. Strings among the children become text nodes, so they are never markup. */
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const SYSTEM_IS_DARK = matchMedia("(prefers-color-scheme: dark)");
const THEME_KEY = "headwise-theme";

/** A notebook's sandboxed frame has no storage, and throws when asked for it. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

/** The system's, unless the user chose the other. Canvases redraw on the event "themechange". */
const theme = {
  colours: new Map(),

  get system() {
    return SYSTEM_IS_DARK.matches ? "dark" : "light";
  },

  set(name) {
    document.documentElement.dataset.theme = name;
    this.colours.clear();
    document.dispatchEvent(new Event("themechange"));
  },

  restore() {
    this.set(withStorage((storage) => storage.getItem(THEME_KEY)) ?? this.system);
  },

  toggle() {
    const name = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
    withStorage((storage) =>
      name === this.system ? storage.removeItem(THEME_KEY) : storage.setItem(THEME_KEY, name),
    );
    this.set(name);
  },

  /** A colour of theme.css, such as "ink", as [red, green, blue]. */
  rgb(name) {
    if (!this.colours.has(name)) {
      const hex = getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
      this.colours.set(name, [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
    }
    return this.colours.get(name);
  },
};

SYSTEM_IS_DARK.addEventListener("change", () => theme.restore());
theme.restore();

/** The name in theme.css of a head's colour: for theme.rgb, or for `var(--${name})`. */
function headColour(head) {
  return `head-${head % HEAD_COLOURS}`;
}

/** From the colour of zero, at 0, to the named colour, at 1. */
function sequential(share, name = "positive") {
  const zero = theme.rgb("zero"), full = theme.rgb(name);
  const t = clamp(share, 0, 1) || 0;
  return zero.map((from, i) => Math.round(from + (full[i] - from) * t));
}

/** Orange at -1, through the colour of zero, to blue at 1. */
function diverging(share) {
  return sequential(Math.abs(share), share < 0 ? "negative" : "positive");
}

function cssColour([red, green, blue]) {
  return `rgb(${red} ${green} ${blue})`;
}

/** Black or white, whichever reads better on this colour. */
function inkOn([red, green, blue]) {
  return 0.299 * red + 0.587 * green + 0.114 * blue > 135 ? "#000000" : "#ffffff";
}
