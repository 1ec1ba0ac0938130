// Episodes of one task, side by side.
import { advantageBadge, callCard } from "./call.js";
import { isOn } from "./controls.js";
import { el } from "./dom.js";
import { asNumber } from "./format.js";
import { folded, labelled, sharedMessages, valueParts } from "./messages.js";

function episodeColumn(episode, heading, shared) {
  const numbers = [...Object.entries(episode.scores ?? {}), ...Object.entries(episode.role_rewards ?? {})];
  return el(
    "article.card.episode",
    {},
    el(
      "header",
      {},
      el("h3", { title: episode.episode_id }, heading),
      episode.outcome !== "scored" && el("span.badge.caution", {}, episode.outcome),
      el("span.reward", {}, el("span", {}, "reward"), asNumber(episode.reward)),
    ),
    el(
      "section.result",
      {},
      episode.advantage != null && el("p.facts", {}, advantageBadge(episode.advantage)),
      episode.error && labelled("error", "error", folded(episode.error)),
      episode.answer != null && labelled("answer", "answer", valueParts(episode.answer)),
      episode.dropped && el("p.facts", {}, `Not trained: ${episode.dropped}`),
      episode.attempts > 1 && el("p.facts", {}, `${episode.attempts} attempts`),
      numbers.length > 0 &&
        el(
          "p.facts",
          {},
          numbers.map(([name, n]) => el("span", {}, `${name} `, el("b", {}, asNumber(n)))),
        ),
    ),
    episode.calls.map((call, index) => callCard(call, index, episode, shared, isOn("tokens"))),
  );
}

function taskCard({ task, title }, about) {
  const fields = Object.entries(task).filter(([, value]) => value !== title);
  return el(
    "div.card.task",
    {},
    el("header", {}, el("h2", { dir: "auto" }, title), el("p", {}, about)),
    fields.length > 0 &&
      el(
        "dl",
        {},
        fields.map(([name, value]) => [el("dt", {}, name), el("dd", {}, valueParts(value))]),
      ),
  );
}

/** `columns` are pairs of an episode and its heading. */
export function sideBySide(columns, about) {
  const episodes = columns.map(([episode]) => episode);
  const shared = sharedMessages(episodes);
  const rows = 2 + Math.max(...episodes.map(({ calls }) => calls.length));
  return [
    taskCard(episodes[0], about),
    el(
      "div.columns",
      { tabindex: 0, role: "group", "aria-label": "Episodes", "--rows": rows },
      columns.map((column) => episodeColumn(...column, shared)),
    ),
  ];
}

export const tokenKey = () =>
  el(
    "span.key",
    { "aria-hidden": "true" },
    "likely",
    [0.05, 0.35, 0.65, 0.95].map((surprise) => el("span.token", { "--surprise": surprise })),
    "unlikely",
  );

/** A small square for each episode, darker for a higher reward. */
export function rewardChips(episodes, [low, high]) {
  return el(
    "span.chips",
    {},
    episodes.map(({ outcome, reward }) =>
      el("i.chip", {
        "data-outcome": outcome,
        "--level": reward == null ? 0 : (reward - low) / (high - low),
        title: `${outcome}, reward ${asNumber(reward)}`,
      }),
    ),
  );
}

/** Points the list's links at the current URL, and marks the open one. */
export function markOpenRow(list, openKey, linkOf) {
  for (const row of list.querySelectorAll("a.row")) {
    row.href = linkOf(row.dataset.key);
    row.setAttribute("aria-current", row.dataset.key === openKey);
  }
}
