// The attention viewer. viewer.py wraps this file in a function and calls `define`.
// It stays ASCII, so that a page's charset cannot matter, and tokens reach the page only as text nodes.

const WORD_START = "\u2581";
const OTHER = { query: "key", key: "query" };
const ROW = 20, SPAN = 240, FAINTEST_LINE = 0.01;

const range = (count) => Array.from({ length: count }, (_, index) => index);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const percent = (weight) => `${Math.round(100 * weight)}%`;
const press = (button, pressed) => button.setAttribute("aria-pressed", pressed);
const hex = (share) => Math.round(255 * share).toString(16).padStart(2, "0");

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

/** Gives a kind of attention its `weight` function, which undoes viewer.py's encoding. */
function unpack(kind) {
  const roots = atob(kind.roots), heads = kind.colours.length, rows = kind.query.length, columns = kind.key.length;
  const weight = (layer, head, query, key) =>
    (roots.charCodeAt(((layer * heads + head) * rows + query) * columns + key) / 255) ** 2;
  return { ...kind, heads, rows, columns, weight };
}

/** Paints a pixel for each cell; the style sheet stretches them. */
function paint(canvas, rows, columns, colour, opacity) {
  const image = new ImageData(columns, rows);
  const [red, green, blue] = [1, 3, 5].map((start) => parseInt(colour.slice(start, start + 2), 16));
  for (let cell = 0, at = 0; cell < rows * columns; cell++) {
    image.data[at++] = red;
    image.data[at++] = green;
    image.data[at++] = blue;
    image.data[at++] = 255 * opacity(Math.floor(cell / columns), cell % columns);
  }
  Object.assign(canvas, { width: columns, height: rows }).getContext("2d").putImageData(image, 0, 0);
}

/** Makes a group of buttons one stop for Tab, within which the arrows move. */
function rove(group, columns) {
  const buttons = [...group.children];
  const stopAt = (stop) => buttons.forEach((button) => (button.tabIndex = button === stop ? 0 : -1));
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  stopAt(buttons[0]);
  group.onkeydown = (event) => {
    const from = buttons.indexOf(event.target);
    const to = { Home: 0, End: buttons.length - 1 }[event.key] ?? from + moves[event.key];
    if (Number.isNaN(to)) return;
    event.preventDefault();
    if (!buttons[to]) return;
    stopAt(buttons[to]);
    buttons[to].focus();
  };
}

class Viewer {
  layer = 0;
  view = "lines";
  held = null; // a word, as {side, index}, that was chosen by click or keyboard
  pointed = null; // the word under the pointer, which goes before the held one

  constructor(root, kinds) {
    this.find = (selector) => root.querySelector(selector);
    this.all = (selector) => [...root.querySelectorAll(selector)];
    this.kinds = kinds.map(unpack);
    this.canvas = this.find(".plot canvas");
    for (const kind of this.kinds) {
      add(this.find(".kinds"), "button", { textContent: kind.title, onclick: () => this.open(kind) });
    }
    for (const button of this.all(".views button")) button.onclick = () => this.change({ view: button.value });
    this.canvas.onpointermove = (event) => this.readCell(event);
    this.canvas.onpointerleave = () => this.draw();
    root.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.change({ held: null, pointed: null });
      // A notebook would take these keys to move between its cells.
      if (/^(Arrow.*|Home|End|Enter| )$/.test(event.key)) event.stopPropagation();
    });
    this.open(this.kinds[0]);
  }

  change(state) {
    Object.assign(this, state);
    this.draw();
  }

  open(kind) {
    const kept = kind.heads === this.kind?.heads;
    this.kind = kind;
    this.buildGrid();
    this.buildWords("query");
    this.buildWords("key");
    const heads = kept ? this.heads : range(kind.heads);
    this.change({ heads, layer: Math.min(this.layer, kind.layers - 1), held: null, pointed: null });
  }

  /** The chosen heads with one added or removed. The last one stays. */
  toggled(head) {
    const heads = range(this.kind.heads).filter((other) => this.heads.includes(other) !== (other === head));
    return heads.length ? heads : this.heads;
  }

  buildGrid() {
    const { kind } = this, grid = this.find(".grid"), heads = range(kind.heads);
    const button = (className, textContent, title, state, head) => {
      const made = add(grid, "button", { className, textContent, title });
      made.onclick = (event) => this.change(state(event));
      if (head !== undefined) made.style.setProperty("--colour", kind.colours[head]);
      return made;
    };
    grid.replaceChildren();
    grid.style.setProperty("--heads", kind.heads);
    grid.style.setProperty("--thumb", `${clamp(Math.floor(336 / kind.heads), 24, 64)}px`);
    button("all", "All", "All heads", () => ({ heads }));
    for (const head of heads) button("head", head, `Head ${head}`, () => ({ heads: this.toggled(head) }), head);
    for (const layer of range(kind.layers)) {
      button("layer", layer, `Layer ${layer}`, () => ({ layer }));
      for (const head of heads) {
        const state = (event) => ({ layer, heads: event.shiftKey ? this.toggled(head) : [head] });
        const canvas = add(button("thumb", "", `Layer ${layer}, head ${head}`, state, head), "canvas");
        // At this size the weights themselves would be too faint.
        paint(canvas, kind.rows, kind.columns, kind.colours[head], (q, k) => kind.weight(layer, head, q, k) ** 0.5);
        if (Math.max(kind.rows, kind.columns) <= 32) canvas.style.imageRendering = "pixelated";
      }
    }
    rove(grid, kind.heads + 1);
  }

  buildWords(side) {
    const list = this.find(`.${side}`);
    list.replaceChildren();
    this.kind[side].forEach((token, index) => {
      const word = { side, index }, button = add(list, "button", { title: token });
      add(button, "i");
      const label = add(button, "span"), starts = token.length > 1 && token.startsWith(WORD_START);
      if (starts) add(label, "small", { textContent: WORD_START });
      label.append(token.slice(starts ? 1 : 0));
      button.onpointerenter = () => this.change({ pointed: word });
      button.onclick = () => this.change({ held: this.held === word ? null : word, pointed: null });
      button.onfocus = () => button.matches(":focus-visible") && this.change({ held: word, pointed: null });
    });
    list.onpointerleave = () => this.change({ pointed: null });
    rove(list, 1);
  }

  get word() {
    return this.pointed ?? this.held;
  }

  /** Whether a cell is in the row or column of the word in focus, or no word is. */
  follows(query, key) {
    const { word } = this;
    return !word || word.index === (word.side === "query" ? query : key);
  }

  mean(query, key) {
    let sum = 0;
    for (const head of this.heads) sum += this.kind.weight(this.layer, head, query, key);
    return sum / this.heads.length;
  }

  draw() {
    const { kind, layer, heads, view } = this;
    const mark = (selector, test) => this.all(selector).forEach((button, index) => press(button, test(index, button)));
    mark(".kinds button", (index) => this.kinds[index] === kind);
    mark(".views button", (_, button) => button.value === view);
    mark(".all", () => heads.length === kind.heads);
    mark(".head", (head) => heads.includes(head));
    mark(".layer", (index) => index === layer);
    mark(".thumb", (index) => Math.floor(index / kind.heads) === layer && heads.includes(index % kind.heads));
    const several = heads.length === kind.heads ? "all heads" : `heads ${heads.join(", ")}`;
    const which = heads.length === 1 ? `head ${heads[0]}` : (view === "heat" ? "mean of " : "") + several;
    this.find(".chosen").textContent = this.canvas.ariaLabel = `Layer ${layer}, ${which}`;
    this.find(".viewer").dataset.view = view;
    this.drawWords();
    if (view === "lines") this.drawLines();
    else this.drawHeat();
  }

  /** Marks the word in focus, shades each word opposite by a stripe for each head, and names the strongest. */
  drawWords() {
    const { kind, word, heads } = this;
    const cell = (index) => (word.side === "query" ? [word.index, index] : [index, word.index]);
    const stripes = (index) =>
      heads.map((head, place) => {
        const colour = kind.colours[head] + hex(0.8 * kind.weight(this.layer, head, ...cell(index)));
        return `${colour} ${(100 * place) / heads.length}% ${(100 * (place + 1)) / heads.length}%`;
      });
    for (const side of ["query", "key"]) {
      this.all(`.${side} button`).forEach((button, index) => {
        press(button, this.held?.side === side && this.held.index === index);
        button.className = word?.side !== side ? "" : word.index === index ? "followed" : "faded";
        const opposite = word?.side === OTHER[side];
        button.firstChild.style.background = opposite ? `linear-gradient(90deg, ${stripes(index)})` : "";
      });
    }
    let reading = `Each word on the left attends to those ${this.view === "lines" ? "on the right" : "above"}.`;
    if (word) {
      const strongest = kind[OTHER[word.side]]
        .map((token, index) => ({ token, weight: this.mean(...cell(index)) }))
        .filter(({ weight }) => weight > 0)
        .sort((a, b) => b.weight - a.weight)
        .slice(0, 3)
        .map(({ token, weight }) => `${token} ${percent(weight)}`);
      const arrow = word.side === "query" ? "\u2192" : "\u2190";
      reading = `${kind[word.side][word.index]}  ${arrow}  ${strongest.join("   ")}`;
    }
    this.find(".reading").textContent = reading;
  }

  resize(step, width, height) {
    this.find(".plot").style.setProperty("--step", `${step}px`);
    Object.assign(this.canvas.style, { width: `${width}px`, height: `${height}px` });
  }

  drawLines() {
    const { kind, heads, canvas } = this, height = ROW * Math.max(kind.rows, kind.columns);
    const sharpness = clamp(devicePixelRatio, 1, 2), faintest = this.word ? 0 : FAINTEST_LINE;
    this.resize(ROW, SPAN, height);
    const pen = Object.assign(canvas, { width: SPAN * sharpness, height: height * sharpness }).getContext("2d");
    pen.scale(sharpness, sharpness);
    pen.lineWidth = this.word ? 2.5 : Math.max(1, 2 / Math.sqrt(heads.length));
    heads.forEach((head, place) => {
      // Heads that agree would otherwise hide one another.
      const middle = ROW / 2 + (place - (heads.length - 1) / 2) * Math.min(1.5, 10 / heads.length);
      pen.strokeStyle = kind.colours[head];
      for (let query = 0; query < kind.rows; query++) {
        for (let key = 0; key < kind.columns; key++) {
          const weight = kind.weight(this.layer, head, query, key);
          if (weight <= faintest || !this.follows(query, key)) continue;
          pen.globalAlpha = weight;
          pen.beginPath();
          pen.moveTo(2, query * ROW + middle);
          pen.lineTo(SPAN - 2, key * ROW + middle);
          pen.stroke();
        }
      }
    });
  }

  drawHeat() {
    const { rows, columns, colours } = this.kind;
    const accent = getComputedStyle(this.canvas).getPropertyValue("--accent").trim();
    const colour = this.heads.length === 1 ? colours[this.heads[0]] : accent;
    const step = clamp(Math.floor((this.find(".scroll").offsetWidth - 130) / columns), 12, 26);
    this.resize(step, step * columns, step * rows);
    this.find(".scale").style.setProperty("--colour", colour);
    paint(this.canvas, rows, columns, colour, (q, k) => this.mean(q, k) * (this.follows(q, k) ? 1 : 0.2));
  }

  readCell({ offsetX, offsetY }) {
    if (this.view !== "heat") return;
    const { kind, canvas } = this;
    const query = clamp(Math.floor((offsetY / canvas.clientHeight) * kind.rows), 0, kind.rows - 1);
    const key = clamp(Math.floor((offsetX / canvas.clientWidth) * kind.columns), 0, kind.columns - 1);
    const weight = percent(this.mean(query, key));
    this.find(".reading").textContent = `${kind.query[query]}  \u2192  ${kind.key[key]} ${weight}`;
  }

  /** A notebook's theme need not be the system's, so the colour of the surrounding text decides. */
  matchTheme(host) {
    const pen = document.createElement("canvas").getContext("2d");
    pen.fillStyle = getComputedStyle(host).color;
    pen.fillRect(0, 0, 1, 1);
    const [red, green, blue] = pen.getImageData(0, 0, 1, 1).data;
    const dark = red + green + blue > 3 * 128, { classList } = this.find(".viewer");
    if (classList.contains("dark") === dark) return;
    classList.toggle("dark", dark);
    this.draw();
  }
}

/** A custom element starts itself wherever and whenever a notebook inserts it, and needs no id. */
function define(tag, inside) {
  if (customElements.get(tag)) return;
  customElements.define(tag, class extends HTMLElement {
    connectedCallback() {
      if (!this.viewer) {
        this.attachShadow({ mode: "open" }).innerHTML = inside;
        this.setAttribute("data-lm-suppress-shortcuts", "true"); // JupyterLab sees keys before the viewer does
        this.viewer = new Viewer(this.shadowRoot, JSON.parse(this.dataset.kinds));
      }
      const match = () => this.viewer.matchTheme(this);
      const { signal } = (this.connection = new AbortController()), observer = new MutationObserver(match);
      for (const element of [document.documentElement, document.body]) observer.observe(element, { attributes: true });
      signal.onabort = () => observer.disconnect();
      this.scheme = matchMedia("(prefers-color-scheme: dark)");
      this.scheme.addEventListener("change", match, { signal });
      addEventListener("load", match, { signal });
      match();
    }

    disconnectedCallback() {
      this.connection.abort();
    }
  });
}
