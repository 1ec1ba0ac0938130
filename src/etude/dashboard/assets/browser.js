// The episode browser: filters, a list of groups, and the open group.
import { scrollToFirstMatch } from "./columns.js";
import { choice, entry, stepThroughLinks } from "./controls.js";
import { el, emptyNote, fill, loadingInto } from "./dom.js";
import { asCount, asExact, asMoment, asNumber, byValue, counted, formatFor, meanReward } from "./format.js";
import { groupView, groupViewState, markOpenRow, tokensChoice } from "./group.js";
import { extent } from "./plot.js";
import { patternOf } from "./search.js";
import { isStoredAgain } from "./source.js";
import { amendState, chosenRun, linkAfresh, NOTHING_PICKED, noteState, readState } from "./state.js";
import { textLine } from "./text.js";

const ROWS_AT_FIRST = 60;
const FEW_STEPS = 30;
const SIDE_BY_SIDE = 4; // a larger group opens on two
const DIRECTIONS = { lowest: 1, highest: -1 };
const stepOf = (groupKey) => groupKey?.match(/^\d+(?=\/)/)?.[0];
const whereFrom = (group) => `${asMoment(group)}${group.split === "val" ? " · validation" : ""}`;

function readFilter() {
  const { text, split, step, outcome, min_reward, max_reward, sort } = readState();
  return {
    text: patternOf() ? text : undefined,
    split,
    step: step && String(Number(step)),
    outcome,
    min_reward,
    max_reward,
    sort,
  };
}

/** Null if the filter treats a group's episodes alike. `found` is what a search gave. */
function episodeTest({ text, outcome, min_reward, max_reward }, found) {
  if ([text, outcome, min_reward, max_reward].every((value) => value == null)) return null;
  return ({ number, reward, ...episode }) =>
    (text == null || found.has(number)) &&
    (outcome == null || episode.outcome === outcome) &&
    (min_reward == null || (reward != null && reward >= Number(min_reward))) &&
    (max_reward == null || (reward != null && reward <= Number(max_reward)));
}

function matchingGroups(groups, filter, found) {
  const passes = episodeTest(filter, found);
  const rows = groups
    .filter(({ split }) => filter.split == null || split === filter.split)
    .map((group) => ({ group, matches: passes ? group.episodes.filter(passes) : group.episodes }))
    .filter(({ matches }) => matches.length)
    .map((row) => ({ ...row, reward: meanReward(row.group.episodes) }));
  const direction = Object.hasOwn(DIRECTIONS, filter.sort) && DIRECTIONS[filter.sort];
  return direction ? rows.sort(byValue((row) => row.reward, direction)) : rows;
}

/** The episodes that pass the other filters, and whose text a report lacks. */
const countLeftOut = (groups, filter) =>
  matchingGroups(groups, { ...filter, text: null })
    .flatMap(({ matches }) => matches)
    .filter(({ held }) => !held).length;

/** A small square for each episode, darker for a higher reward. */
const rewardChip = ({ outcome, reward }, [low, high], matches) =>
  el(matches ? "i.chip" : "i.chip.other", {
    "data-outcome": outcome,
    "--level": reward == null ? 0 : (reward - low) / (high - low),
    title: `${outcome}, reward ${asExact(reward)}`,
  });

function groupRows(rows) {
  const rewards = rows.flatMap(({ group }) => group.episodes.flatMap(({ reward }) => reward ?? []));
  const [low, high] = extent(rewards);
  const range = low < high ? [low, high] : [Math.min(0, low), Math.max(1, high)];
  const asReward = formatFor(
    rows.map(({ reward }) => reward),
    asNumber,
    6,
  );
  return rows.map(({ group, matches, reward }) =>
    el(
      "a.row",
      { "data-key": group.key },
      el("span.title", {}, textLine(group.title)),
      el(
        "span.where",
        {},
        whereFrom(group),
        matches.length < group.episodes.length && ` · ${matches.length} of ${group.episodes.length}`,
        !group.episodes.some(({ held }) => held) && " · rewards only",
      ),
      el(
        "span.chips",
        {},
        group.episodes
          .toSorted(byValue((e) => e.reward, -1))
          .map((e) => rewardChip(e, range, matches.includes(e))),
      ),
      el("span.value", { title: asExact(reward) }, asReward(reward)),
    ),
  );
}

async function openGroup(context, key, filter) {
  const { source, run, signal } = context;
  const step = stepOf(key);
  const group = step && (await source.groups(run, step, signal)).find((each) => each.key === key);
  // As an error it is tried again, and a resumed run may bring the group back.
  if (!group) throw new Error("That group is not here. Choose one from the list.");
  const passes = episodeTest(filter, filter.text && (await source.search(run, filter.text, step, signal)));
  const members = group.episodes
    .map((episode, index) => ({ ...episode, label: `Episode ${index + 1}`, matches: passes?.(episode) }))
    .sort((a, b) => Boolean(b.matches) - Boolean(a.matches) || byValue((e) => e.reward, -1)(a, b));
  const [first, ...rest] = members.filter(({ held }) => held);
  // What teaches most is the episode whose reward is furthest from the first's.
  const [contrast] = rest.toSorted(
    byValue((e) => (e.reward == null ? null : Math.abs(e.reward - first.reward)), -1),
  );
  const matching = passes && members.filter(({ matches }) => matches).length;
  const compare = linkAfresh({ view: "changes", task: group.group_id.split("-").at(-1) });
  const about = [
    `${whereFrom(group)} · ${group.group_id} · ${counted(members.length, "episode")}`,
    passes && `, of which ${asCount(matching)} ${matching === 1 ? "matches" : "match"}`,
    group.split === "val" && [" · ", el("a", { href: compare }, "before and after training")],
  ];
  const usual = members.length <= SIDE_BY_SIDE ? members : [first, contrast];
  return groupView(context, { title: group.title, about, members, usual });
}

function filterControls() {
  const also = { also: { ...NOTHING_PICKED, group: null, rows: null } };
  const number = { type: "number", step: "any", placeholder: "any" };
  const options = (labels) => Object.entries(labels);
  return [
    entry("Text", "text", { type: "search", maxlength: 500, placeholder: "Task, message or answer" }, also),
    choice("Split", "split", options({ "": "Both", train: "Training", val: "Validation" }), also),
    entry("Step", "step", { ...number, step: 1, min: 0 }, also),
    choice(
      "Outcome",
      "outcome",
      options({ "": "Any", scored: "Scored", failed: "Failed", unscored: "Unscored" }),
      also,
    ),
    entry("Reward from", "min_reward", number, also),
    entry("to", "max_reward", number, also),
    choice("Order", "sort", options({ "": "Newest", lowest: "Worst", highest: "Best" }), also),
  ];
}

export function browserView(source) {
  const [controls, tokens] = [filterControls(), tokensChoice()];
  const list = el("nav.card.list", { "aria-label": "Groups", onkeydown: stepThroughLinks });
  const detail = el("div.opened");
  const [loadList, loadDetail] = [loadingInto(list), loadingInto(detail, scrollToFirstMatch)];
  let listed = {}; // what the list answers, its first group, and whether it has been whole
  let runs;

  /** The first group goes into the address, so that it stays open when newer ones arrive. */
  function showGroup() {
    const [run, filter] = [chosenRun(runs), readFilter()];
    if (!list.isConnected) return;
    if (!readState().group && listed.first) noteState({ group: listed.first });
    const key = readState().group;
    markOpenRow(list, "group", key);
    const open = async (signal) => key && openGroup({ source, runs, run, signal }, key, filter);
    loadDetail([run.name, run.history, isStoredAgain(run, stepOf(key)), key, filter, groupViewState()], open);
  }

  function listContent(groups, filter, found, isWhole) {
    const rows = matchingGroups(groups, filter, found);
    const limit = Number(readState().rows) || ROWS_AT_FIRST;
    const episodes = rows.reduce((sum, { matches }) => sum + matches.length, 0);
    const tally = `${counted(episodes, "episode")} in ${counted(rows.length, "group")}`;
    const unsearched = filter.text && !source.live && countLeftOut(groups, filter);
    const none = Object.values(filter).some(Boolean) ? "No episode matches" : "No episodes yet";
    const more = () => amendState({ rows: 2 * limit });
    listed.wasWhole ||= isWhole;
    if (isWhole || !filter.sort) listed.first ??= rows[0]?.group.key;
    return [
      isWhole ? rows.length > 0 && el("p.count", {}, tally) : el("p.count.searching", {}, `${tally} so far`),
      unsearched > 0 &&
        el(
          "p.count.absent",
          {},
          `${counted(unsearched, "episode")} that this report leaves out were not searched.`,
        ),
      rows.length ? groupRows(rows.slice(0, limit)) : isWhole && emptyNote(none),
      rows.length > limit && el("button.page", { "data-key": "more", onclick: more }, "More groups"),
    ];
  }

  /** A long run comes in parts, and each is shown as it arrives, unless it would replace a whole list. */
  async function listGroups(run, filter, signal) {
    let [groups, found] = [[], new Map()];
    const content = (isWhole) => listContent(groups, filter, found, isWhole);
    const showPart = () => signal.aborted || listed.wasWhole || (fill(list, content(false)), showGroup());
    // A long run's whole list takes seconds, and a search that finds little need not wait for it.
    const loadGroups = async () => {
      const steps = [...new Set(found.values())].sort((a, b) => b - a);
      groups =
        filter.text && filter.step == null && source.live && steps.length <= FEW_STEPS
          ? (await Promise.all(steps.map((step) => source.groups(run, String(step), signal)))).flat()
          : await source.groups(run, filter.step, signal, (part) => ((groups = part), showPart()));
    };
    if (filter.text) {
      let loading;
      const onPart = (part) => {
        found = part;
        loading ??= loadGroups().then(
          () => (loading = null),
          () => {},
        );
        showPart();
      };
      found = await source.search(run, filter.text, filter.step, signal, onPart);
      await loading;
    }
    await loadGroups();
    signal.throwIfAborted();
    return content(true);
  }

  async function refresh(latest) {
    runs = latest;
    const [run, filter] = [chosenRun(runs), readFilter()];
    const wanted = JSON.stringify([run.name, filter]);
    for (const control of controls) control.sync();
    tokens.sync(run);
    if (listed.wanted !== wanted) {
      listed = { wanted, version: run.version };
      list.scrollTop = 0;
    }
    // A new step neither moves a list that is being read, nor cancels one that is loading.
    if (!list.scrollTop && !list.hasAttribute("aria-busy")) listed.version = run.version;
    showGroup();
    await loadList([wanted, listed.version, readState().rows], (signal) => listGroups(run, filter, signal));
    if (listed.wanted === wanted) showGroup();
  }

  return { node: el("div.browser", {}, el("search.controls", {}, controls, tokens), list, detail), refresh };
}
