// A block of users' text: folded if it is long, in its stored order, with what a search found marked.
import { el, fill } from "./dom.js";
import { counted } from "./format.js";
import { placesFound } from "./search.js";

const SHORT = { lines: 12, characters: 900, head: [3, 240], tail: [3, 240] };
export const LONG = { lines: 30, characters: 2400, head: [8, 700], tail: [8, 700] };
const AROUND_A_MARK = 120;
const MOST_MARKS = 500;
const RTL = "\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc";
// Quotes and brackets end a run, so that in ('a', 'b') the two values keep their places.
const RIGHT_TO_LEFT = new RegExp(`[${RTL}](?:[${RTL}\\u200c\\u200d\\d .,:!?-]*[${RTL}])?`, "dg");
const placesRightToLeft = (text) => [...text.matchAll(RIGHT_TO_LEFT)].map(({ indices }) => indices[0]);
const graphemes = new Intl.Segmenter();

/** A span has a `start`, a `stop`, and a `wrap` that makes its element. */
function spansOf(places, tag, most = Infinity) {
  const spans = [];
  for (const [start, stop] of places) {
    spans.push({ start, stop, wrap: (inner) => el(tag, {}, inner) });
    if (spans.length >= most) break;
  }
  return spans;
}

/** Each layer is a list of spans in order. A span is cut where it crosses one of an outer layer. */
function layered(text, from, to, [layer, ...inner]) {
  if (from >= to) return null;
  if (!layer) return text.slice(from, to);
  const nodes = [];
  for (const { start, stop, wrap } of layer) {
    if (start >= to) break;
    if (stop <= from) continue;
    const [first, last] = [Math.max(start, from), Math.min(stop, to)];
    nodes.push(layered(text, from, first, inner), wrap(layered(text, first, last, inner)));
    from = last;
  }
  return [nodes, layered(text, from, to, inner)];
}

/** Its start, its end, where a prompt has its question, and what is around each mark. */
function keptRanges(text, marks, { lines, characters, head, tail }) {
  const all = text.split("\n");
  if (all.length <= lines && text.length <= characters) return [[0, text.length]];
  const segments = graphemes.segment(text);
  const whole = (index) => segments.containing(Math.max(0, index))?.index ?? text.length;
  const wanted = [
    [0, Math.min(all.slice(0, head[0]).join("\n").length, head[1])],
    ...marks.map(({ start, stop }) => [start - AROUND_A_MARK, stop + AROUND_A_MARK]),
    [text.length - Math.min(all.slice(-tail[0]).join("\n").length, tail[1]), text.length],
  ];
  const kept = [];
  for (const [start, stop] of wanted.map((range) => range.map(whole)).sort((a, b) => a[0] - b[0])) {
    if (kept.length && start <= kept.at(-1)[1]) kept.at(-1)[1] = Math.max(kept.at(-1)[1], stop);
    else kept.push([start, stop]);
  }
  return kept;
}

/** The word at which a text starts to differ from those beside it. */
function differingWord(text, index) {
  const start = graphemes.segment(text).containing(index)?.index;
  if (start == null) return [];
  const end = start + text.slice(start).match(/^\s*\S{0,24}/u)[0].length;
  const stop = Math.max(graphemes.segment(text).containing(end)?.index ?? text.length, index + 1);
  return [{ start, stop, wrap: (inner) => el("span.differs", {}, inner) }];
}

/** `tokens` are spans. `differsAt` is an index in the text. */
export function textBlock(text, { tokens = [], differsAt = -1, limits = SHORT } = {}) {
  const [found, differing] = [spansOf(placesFound(text), "mark", MOST_MARKS), differingWord(text, differsAt)];
  const layers = [spansOf(placesRightToLeft(text), "bdi"), found, differing, tokens];
  const kept = keptRanges(text, [found[0], differing[0]].filter(Boolean), limits);
  const node = el("div.text");
  const button = (label, onclick) => el("button.fold", { onclick, "data-key": "fold" }, label);
  const fold = () =>
    fill(
      node,
      kept.map(([start, stop], index) => [
        index > 0 && button(counted(start - kept[index - 1][1], "more character"), unfold),
        layered(text, start, stop, layers),
      ]),
    );
  function unfold() {
    const again = () => button("Fold", () => (fold(), node.scrollIntoView({ block: "nearest" })));
    fill(node, again(), layered(text, 0, text.length, layers), again());
  }
  fold();
  return node;
}

/** For a title, which is never folded. */
export const textLine = (text) =>
  layered(text, 0, text.length, [
    spansOf(placesRightToLeft(text), "bdi"),
    spansOf(placesFound(text), "mark"),
  ]);
