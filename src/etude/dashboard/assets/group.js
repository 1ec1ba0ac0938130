// One task: its fields, a button for each of its episodes, and those that are picked.
import { episodeColumns } from "./columns.js";
import { choice } from "./controls.js";
import { el, emptyNote } from "./dom.js";
import { asExact, asMoment, asNumber, formatFor } from "./format.js";
import { valueParts } from "./messages.js";
import { amendState, linkTo, NOTHING_PICKED, readList, readState } from "./state.js";
import { textLine } from "./text.js";

const LEFT_OUT = "This report has only its reward. etude ui shows every episode.";

function taskCard(title, about, task) {
  const fields = Object.entries(task ?? {}).filter(([, value]) => value !== title);
  return el(
    "div.card.task",
    {},
    el("header", {}, el("h2", {}, textLine(title)), el("p", {}, about)),
    fields.length > 0 &&
      el(
        "dl",
        {},
        fields.map(([name, value]) => [el("dt", {}, name), el("dd", {}, valueParts(value))]),
      ),
  );
}

function picker(members, picked, asReward) {
  const button = ({ number, label, outcome, reward, held, matches }) => {
    const on = picked.includes(number);
    const pick = (on ? picked.filter((other) => other !== number) : [...picked, number]).join() || "none";
    return el(
      `button.pick${matches ? ".match" : ""}`,
      {
        "aria-pressed": String(on),
        "data-key": `pick ${number}`,
        disabled: !held,
        title: held ? `Reward ${asExact(reward)}` : LEFT_OUT,
        onclick: () => amendState({ pick, open: null }),
      },
      el("span", {}, label),
      outcome !== "scored" && el("span.caution", {}, outcome),
      reward != null && el("b", {}, asReward(reward)),
    );
  };
  const leftOut = members.filter(({ held }) => !held).length;
  return el(
    "div.picker",
    { role: "group", "aria-label": "Episodes to show" },
    members.length > 1 && members.map(button),
    leftOut > 0 &&
      el("span.absent", {}, `This report leaves out the text of ${leftOut} of these ${members.length}.`),
  );
}

/** A pinned episode stays beside those of any other group or run. */
function columnHeader({ episode, label, pin }, asReward) {
  const pinned = readState().pin === pin;
  const onclick = () => amendState({ pin: pinned ? null : pin, open: null });
  return el(
    "header",
    {},
    el("h3", { title: episode.episode_id }, label),
    episode.outcome !== "scored" && el("span.badge.caution", {}, episode.outcome),
    el(
      "button.action",
      { onclick, "data-key": `pin ${pin}`, title: "Compare it with another group's" },
      pinned ? "Unpin" : "Pin",
    ),
    el("span.reward", { title: asExact(episode.reward) }, el("span", {}, "reward"), asReward(episode.reward)),
  );
}

async function pinnedColumn(source, runs, signal) {
  const { pin } = readState();
  const [, number, name] = pin?.match(/^(\d+)\/(.*)$/s) ?? [];
  const run = runs.find((each) => each.name === name);
  const episode = run && (await source.episode(run, Number(number), signal));
  return (
    episode && {
      episode,
      pin,
      label: `${runs.length > 1 ? `${name} · ` : ""}${asMoment(episode)} · ${episode.episode_id}`,
    }
  );
}

/** Each of `members` has a `label`. `usual` are those to show until the address names others. */
export async function groupView({ source, runs, run, signal }, { title, about, members, usual }) {
  const named = readList("pick")?.map((number) => members.find((member) => member.number === Number(number)));
  const picked = (named ?? usual).filter((member) => member?.held);
  const columnOf = async ({ number, label }) => ({
    episode: await source.episode(run, number, signal),
    label,
    pin: `${number}/${run.name}`,
  });
  const [pinned, ...loaded] = await Promise.all([
    pinnedColumn(source, runs, signal),
    ...picked.map(columnOf),
  ]);
  const own = loaded.filter(({ episode }) => episode);
  const columns = pinned && !own.some(({ pin }) => pin === pinned.pin) ? [pinned, ...own] : own;
  const asReward = formatFor(
    [...members, ...columns.map(({ episode }) => episode)].map(({ reward }) => reward),
    asNumber,
    8,
  );
  const none = members.some(({ held }) => held) ? ["No episode is picked"] : ["Not in this report", LEFT_OUT];
  return [
    taskCard(title, about, own[0]?.episode.task),
    picker(
      members,
      picked.map(({ number }) => number),
      asReward,
    ),
    columns.length
      ? episodeColumns(columns.map((column) => ({ ...column, header: columnHeader(column, asReward) })))
      : emptyNote(...none),
  ];
}

/** What `groupView` reads from the address, but for the open calls, which it changes by itself. */
export const groupViewState = () => ["pick", "pin", "tokens", "text"].map((name) => readState()[name]);

export function tokensChoice() {
  const control = choice("Tokens", "tokens", null, { replace: true });
  function sync(run) {
    const { tokens = "" } = readState();
    const byTeacher = run.metrics.teacher_kl ? [["teacher", "By teacher"]] : [];
    const shown = tokens === "teacher" && !byTeacher.length ? "" : tokens;
    control.sync(shown, [["", "By surprise"], ...byTeacher, ["off", "Plain"]]);
  }
  return Object.assign(el("div.shading", {}, control), { sync });
}

/** Points the list's links at the current URL, and marks the open one. */
export function markOpenRow(list, name, openKey) {
  for (const row of list.querySelectorAll("a.row")) {
    row.href = linkTo({ ...NOTHING_PICKED, [name]: row.dataset.key });
    row.setAttribute("aria-current", row.dataset.key === openKey);
  }
}
