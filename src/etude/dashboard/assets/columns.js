// Episodes side by side, from where they part. A call opens and closes in all of them together.
import { advantageBadge, callCard, hasTeacher, showsTokens } from "./call.js";
import { findDivergence } from "./divergence.js";
import { el, fill } from "./dom.js";
import { asExact, asNumber, counted } from "./format.js";
import { labelled, valueParts } from "./messages.js";
import { callMentions, patternOf } from "./search.js";
import { noteState, readList } from "./state.js";
import { textBlock } from "./text.js";

const FEW_CALLS = 6; // up to so many are all open
const MOST_MATCHES_OPEN = 3;
const PARTS = { messages: "in what it was sent", reply: "in its reply", end: "where one has ended" };

function resultOf(episode) {
  const numbers = [...Object.entries(episode.scores ?? {}), ...Object.entries(episode.role_rewards ?? {})];
  const fact = ([name, value]) =>
    el("span", { title: asExact(value) }, `${name} `, el("b", {}, asNumber(value)));
  // Beside a teacher, an advantage of 0 would suggest that nothing is learned.
  const hasAdvantage = episode.advantage === 0 ? !episode.calls.some(hasTeacher) : episode.advantage != null;
  return el(
    "section.result",
    {},
    hasAdvantage && el("p.facts", {}, advantageBadge(episode.advantage)),
    episode.error && labelled("error", "error", textBlock(episode.error)),
    episode.answer != null && labelled("answer", "answer", valueParts(episode.answer)),
    episode.dropped && el("p.facts", {}, `Not trained: ${episode.dropped}`),
    episode.attempts > 1 && el("p.facts", {}, `${episode.attempts} attempts`),
    numbers.length > 0 && el("p.facts", {}, numbers.map(fact)),
  );
}

/** Where they part, each one's last, and the first that a search found. Of a short episode, all. */
function callsToOpen(episodes, indices, from) {
  const pattern = patternOf();
  const matches = indices.filter((i) =>
    episodes.some(({ calls }) => calls[i] && callMentions(calls[i], pattern)),
  );
  const usual =
    indices.length - from <= FEW_CALLS
      ? indices.slice(from)
      : [from, ...episodes.map(({ calls }) => calls.length - 1)];
  return [...usual.filter((index) => index >= from), ...matches.slice(0, MOST_MATCHES_OPEN)];
}

/** Only the columns scroll. If the page did, the search box would move while someone types in it. */
export function scrollToFirstMatch(opened) {
  const mark = opened.querySelector(".columns .text mark");
  if (!mark) return;
  const grid = mark.closest(".columns");
  const [place, view] = [mark, grid].map((node) => node.getBoundingClientRect());
  if (place.bottom > view.bottom) grid.scrollTop += place.top - view.top - view.height / 2;
}

/** Each column has an `episode` and its `header`. */
export function episodeColumns(columns) {
  const episodes = columns.map(({ episode }) => episode);
  const divergence = findDivergence(episodes, showsTokens());
  const indices = [...Array(Math.max(0, ...episodes.map(({ calls }) => calls.length))).keys()];
  const same = Math.min(divergence?.call ?? 0, Math.max(0, indices.length - 1));
  let open = new Set(readList("open")?.map(Number) ?? callsToOpen(episodes, indices, same));
  let from = indices.length <= FEW_CALLS || [...open].some((index) => index < same) ? 0 : same;
  const [guide, grid] = [
    el("p.guide"),
    el("div.columns", { tabindex: 0, role: "group", "aria-label": "Episodes" }),
  ];

  function setOpen(wanted) {
    open = new Set(wanted);
    noteState({ open: [...open].join() || "none" });
    for (const card of grid.querySelectorAll("[data-call]")) card.open = open.has(Number(card.dataset.call));
  }
  const toggle = (index) => (event) => {
    event.preventDefault();
    setOpen(open.has(index) ? [...open].filter((other) => other !== index) : [...open, index]);
  };
  const action = (label, onclick) => el("button.action", { onclick, "data-key": label }, label);

  function draw() {
    const { call, where } = divergence ?? {};
    const showSame = () => ((from = 0), setOpen([...open, 0]), draw());
    fill(
      guide,
      divergence &&
        el(
          "span",
          {},
          where ? `They part at call ${call + 1}, ${PARTS[where]}.` : "Their calls are the same.",
        ),
      from > 0 && action(`Show ${counted(from, "earlier call")}, the same in each`, showSame),
      indices.length > FEW_CALLS && [
        action("Open all", () => setOpen(indices.slice(from))),
        action("Close all", () => setOpen([])),
      ],
    );
    const card = (episode, index) =>
      callCard(episode, index, index === call ? divergence : null, open.has(index), toggle(index));
    grid.style.setProperty("--rows", 2 + indices.length - from);
    fill(
      grid,
      columns.map(({ episode, header }) =>
        el(
          "article.card.episode",
          {},
          header,
          resultOf(episode),
          indices.slice(from, episode.calls.length).map((index) => card(episode, index)),
        ),
      ),
    );
  }
  draw();
  return [guide, grid];
}
