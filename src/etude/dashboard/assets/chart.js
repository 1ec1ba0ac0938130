// A line chart. Its spec has a title, a hint, series, the `range` of steps to show and an `onZoom` to change it.
// It may have a `format`, the steps to `smooth` over, and `fitted`, which lets the axis start above 0.
// A series may have a `link` from a step to a URL.
import { el, fill, svg } from "./dom.js";
import { asCount, asExact, asNumber, formatFor } from "./format.js";
import { extent, leastBy, reaching, roundTicks, scale, smoothed, thinned } from "./plot.js";

const MARGIN = { top: 8, right: 22, bottom: 22 };
const LABEL_PX = { digit: 6.4, gap: 8 };
const FEW_POINTS = 24;
const REACH_PX = 6; // the pointer takes the nearest of the points this close beside it, and so finds a spike
const DRAG_PX = 8;

export const swatch = ({ color, dashed }) =>
  el(dashed ? "i.swatch.dashed" : "i.swatch", { "--color": color });

export class Chart {
  #spec;
  #points = []; // those in the range, each with its series
  #cursor = null; // one of them
  #dragFrom = null;
  #x;
  #y;
  #stepAt;
  #caption = el("figcaption");
  #marks = svg("g");
  #tip = el("div.tip", { hidden: true, "aria-live": "polite" });
  #plot = el("div.plot", {
    tabindex: 0,
    role: "group",
    onpointerdown: (event) => this.#press(event),
    onpointermove: (event) => this.#move(event),
    onpointerup: (event) => this.#release(event),
    onpointercancel: () => ((this.#dragFrom = null), this.#point(null)),
    onpointerleave: (event) => event.pointerType !== "touch" && this.#point(null),
    onfocusout: (event) => this.#plot.contains(event.relatedTarget) || this.#point(null),
    onkeydown: (event) => this.#type(event),
  });
  node = el("figure.card.chart", {}, this.#caption, this.#plot);

  constructor() {
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
  }

  show(spec) {
    this.#spec = { format: asNumber, ...spec };
    const { title, hint, series, format, range } = this.#spec;
    const curves = series.filter((s) => !s.dashed);
    this.#points = curves.flatMap((of) =>
      of.points
        .filter(([step]) => step >= range[0] && step <= range[1])
        .map(([step, value]) => ({ step, value, of })),
    );
    const named = series.filter((s) => s.legend);
    const latest = curves.length === 1 ? curves[0].points.at(-1)[1] : null;
    fill(
      this.#caption,
      el("h3", {}, title),
      named.length > 0 &&
        el(
          "span.legend",
          {},
          named.map((s) => el("span", {}, swatch(s), s.name)),
        ),
      latest != null && el("span.latest", { title: `Latest: ${asExact(latest)}` }, format(latest, 4)),
      el("p", { title: hint }, hint),
    );
    this.#plot.setAttribute("aria-label", `${title} by step. Arrow keys read the values, and + and - zoom.`);
    this.#draw();
    return this.node;
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#plot;
    if (!width) return;
    const { series, format, smooth, fitted, range } = this.#spec;
    const around = series.flatMap((s) => (s.dashed || !this.#points.length ? reaching(s.points, range) : []));
    const [low, high] = extent([
      ...this.#points.map(({ value }) => value),
      ...around.map(([, value]) => value),
    ]);
    const levels = roundTicks(fitted ? low : Math.min(0, low), high, height > 150 ? 6 : 4);
    const labels = levels.map(formatFor(levels, format));
    const left = 2 * LABEL_PX.gap + LABEL_PX.digit * Math.max(4, ...labels.map((label) => label.length));
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const x = (this.#x = scale(...range, left, right));
    const y = (this.#y = scale(levels[0], levels.at(-1), bottom, MARGIN.top));
    this.#stepAt = scale(left, right, ...range);
    const steps = roundTicks(...range, Math.max(2, width / 80), true).filter(
      (s) => s >= range[0] && s <= range[1],
    );
    const path = (points) => {
      const drawn = thinned(reaching(points, range), (step) => Math.floor(x(step)));
      return `M${drawn.map(([a, b]) => `${x(a).toFixed(1)} ${y(b).toFixed(1)}`).join("L")}`;
    };
    const curve = ({ points, color, dashed }) => {
      const shown = reaching(points, range);
      const lines = dashed
        ? svg("path.dashed", { d: path(range.map((step) => [step, points[0][1]])) })
        : [
            smooth > 1 && svg("path.raw", { d: path(points) }),
            svg("path.line", { d: path(smooth > 1 ? smoothed(points, smooth) : points) }),
            shown.length <= FEW_POINTS &&
              shown.map(([a, b]) => svg("circle", { cx: x(a), cy: y(b), r: 2.5 })),
          ];
      return svg("g.series", { "--color": color }, lines);
    };
    // An inner svg clips the lines that leave the range.
    const box = { x: left - 4, y: MARGIN.top - 4, width: right - left + 8, height: bottom - MARGIN.top + 8 };
    const drawing = svg(
      "svg",
      { width, height, "aria-hidden": "true" },
      levels.map((level, index) => [
        svg("line.grid", { x1: left, x2: right, y1: y(level), y2: y(level) }),
        svg("text.level", { x: left - LABEL_PX.gap, y: y(level) + 3.5, "text-anchor": "end" }, labels[index]),
      ]),
      steps.map((step) =>
        svg("text.step", { x: x(step), y: height - 5, "text-anchor": "middle" }, asCount(step)),
      ),
      svg("svg", { ...box, viewBox: Object.values(box).join(" ") }, series.map(curve)),
      this.#marks,
    );
    fill(this.#plot, drawing, this.#tip);
    const { step, of } = this.#cursor ?? {};
    this.#point(this.#points.find((point) => point.step === step && point.of.name === of.name));
  }

  #offset(event) {
    const { left, top } = this.#plot.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  #nearest([across, down]) {
    const beside = (point) => Math.abs(this.#x(point.step) - across);
    const closest = leastBy(this.#points, beside);
    const reach = closest && Math.max(REACH_PX, beside(closest));
    const near = this.#points.filter((point) => beside(point) <= reach);
    return leastBy(near, (point) => Math.hypot(beside(point), this.#y(point.value) - down));
  }

  #press(event) {
    if (event.button || event.target.closest("a")) return;
    [this.#dragFrom] = this.#offset(event);
    this.#plot.setPointerCapture(event.pointerId);
  }

  #isDragging(across) {
    return this.#dragFrom != null && Math.abs(across - this.#dragFrom) >= DRAG_PX;
  }

  #move(event) {
    const at = this.#offset(event);
    if (event.target.closest("a")) return;
    if (!this.#isDragging(at[0])) return this.#point(this.#nearest(at));
    this.#point(null);
    const [x, width] = [Math.min(at[0], this.#dragFrom), Math.abs(at[0] - this.#dragFrom)];
    fill(
      this.#marks,
      svg("rect.selection", { x, width, y: 0, height: this.#plot.clientHeight - MARGIN.bottom }),
    );
  }

  /** A tap only shows the values, since a finger cannot point. The tip then has a link. */
  #release(event) {
    const [at, from] = [this.#offset(event), this.#dragFrom];
    const dragged = this.#isDragging(at[0]);
    this.#dragFrom = null;
    if (from == null) return;
    if (dragged) return this.#spec.onZoom(extent([from, at[0]].map(this.#stepAt)));
    this.#point(this.#nearest(at), event.pointerType === "touch");
    if (event.pointerType !== "touch") this.#open();
  }

  #point(cursor, withLink = false) {
    this.#cursor = cursor;
    this.#tip.hidden = !cursor;
    if (!cursor) return fill(this.#marks);
    const points = this.#points.filter(({ step }) => step === cursor.step);
    const at = this.#x(cursor.step);
    fill(
      this.#marks,
      svg("line.cursor", { x1: at, x2: at, y1: MARGIN.top, y2: this.#plot.clientHeight - MARGIN.bottom }),
      points.map(({ value, of }) =>
        svg("circle.mark", {
          cx: at,
          cy: this.#y(value),
          r: of === cursor.of ? 5 : 3.5,
          "--color": of.color,
        }),
      ),
    );
    fill(
      this.#tip,
      el("strong", {}, `Step ${asCount(cursor.step)}`),
      points.map(({ value, of }) =>
        el(
          of === cursor.of ? "div.nearest" : "div",
          {},
          swatch(of),
          el("span", {}, of.name),
          el("b", {}, asExact(value)),
        ),
      ),
      withLink && cursor.of.link && el("a", { href: cursor.of.link(cursor.step) }, "Open its episodes"),
    );
    const fits = at + this.#tip.offsetWidth + 12 < this.#plot.clientWidth;
    this.#tip.style.left = `${fits ? at + 12 : Math.max(0, at - 12 - this.#tip.offsetWidth)}px`;
  }

  #type(event) {
    if (event.altKey || event.metaKey || event.ctrlKey || event.target !== this.#plot) return;
    const { range, onZoom } = this.#spec;
    const steps = [...new Set(this.#points.map(({ step }) => step))].sort((a, b) => a - b);
    const at = this.#cursor ? steps.indexOf(this.#cursor.step) : steps.length;
    const go = (index, byRun = 0) => {
      const here = this.#points.filter(
        ({ step }) => step === steps[Math.max(0, Math.min(steps.length - 1, index))],
      );
      const same = Math.max(
        0,
        here.findIndex(({ of }) => of.name === this.#cursor?.of.name),
      );
      this.#point(here.at((same + byRun) % here.length));
    };
    const centre = this.#cursor?.step ?? (range[0] + range[1]) / 2;
    const zoom = (factor) => onZoom(range.map((step) => centre + (step - centre) * factor));
    const action = {
      ArrowLeft: () => go(at - 1),
      ArrowRight: () => go(at + 1),
      Home: () => go(0),
      End: () => go(steps.length),
      ...(this.#cursor && { ArrowUp: () => go(at, -1), ArrowDown: () => go(at, 1) }),
      Enter: () => this.#open(),
      "+": () => zoom(1 / 2),
      "-": () => zoom(2),
      Escape: () => onZoom(null),
    }[event.key];
    if (action) (event.preventDefault(), action());
  }

  #open() {
    if (this.#cursor?.of.link) location.hash = this.#cursor.of.link(this.#cursor.step);
  }
}
