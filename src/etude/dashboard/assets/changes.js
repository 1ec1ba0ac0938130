// The same validation tasks at two moments of a run: which got better, which got worse, and how.
import { choice, stepThroughLinks } from "./controls.js";
import { el, emptyNote, fill, loadingInto } from "./dom.js";
import { asCount, asExact, asMoment, byValue, formatFor, meanReward } from "./format.js";
import { groupView, groupViewState, markOpenRow, tokensChoice } from "./group.js";
import { chosenRun, NOTHING_PICKED, noteState, readState } from "./state.js";
import { asChange } from "./summary.js";
import { textLine } from "./text.js";

const MOST_ROWS = 2000;
const KINDS = {
  "": ["All", () => true],
  better: ["Better", (pair) => pair.change > 0],
  worse: ["Worse", (pair) => pair.change < 0],
  same: ["The same", (pair) => pair.change === 0],
  unscored: ["Not scored at both", (pair) => pair.change == null],
};

const momentKey = ({ stage, step }) => (stage === "rl" ? String(step) : stage);

async function tasksAt(source, run, moment, signal) {
  const groups = await source.groups(run, String(moment.step), signal);
  const validated = groups.filter(({ split, stage }) => split === "val" && stage === moment.stage);
  return new Map(validated.reverse().map((group) => [group.group_id.split("-").at(-1), group]));
}

/** Gains, then losses, then the same, then those that lack a reward at either moment. */
function pairTasks(moments) {
  const pairOf = (task) => {
    const groups = moments.map((tasks) => tasks.get(task));
    const [from, to] = groups.map((group) => meanReward(group?.episodes ?? []));
    const change = from == null || to == null ? null : Math.abs(to - from) < 1e-9 ? 0 : to - from;
    return { task, groups, title: groups.find(Boolean).title, from, to, change };
  };
  return [...new Set(moments.flatMap((tasks) => [...tasks.keys()]))]
    .map(pairOf)
    .sort((a, b) => !a.change - !b.change || byValue((pair) => pair.change, -1)(a, b));
}

function pairRow({ task, title, from, to, change }) {
  const asReward = formatFor([from, to]);
  return el(
    "a.row",
    { "data-key": task },
    el("span.title", {}, textLine(title)),
    el("span.where", { title: `${asExact(from)} → ${asExact(to)}` }, `${asReward(from)} → ${asReward(to)}`),
    el("span.value", {}, change != null && asChange(change)),
  );
}

/** It opens on one episode of each moment: that whose reward is nearest the mean. */
function openPair(context, { task, title, groups }) {
  const sides = [...new Set(groups.filter(Boolean))].map((group) =>
    group.episodes.map((episode, index) => ({
      ...episode,
      label: asMoment(group) + (group.episodes.length > 1 ? ` · ${index + 1}` : ""),
    })),
  );
  const typical = (side) => {
    const distance = ({ reward }) => (reward == null ? null : Math.abs(reward - meanReward(side)));
    return side.filter(({ held }) => held).sort(byValue(distance, 1))[0];
  };
  const about = `Validation task ${Number(task) + 1}`; // as etude eval counts
  return groupView(context, { title, about, members: sides.flat(), usual: sides.map(typical) });
}

export function changesView(source) {
  const [from, to] = [
    ["Before", "from"],
    ["After", "to"],
  ].map((names) => choice(...names, null, { also: NOTHING_PICKED }));
  const kinds = Object.entries(KINDS).map(([value, [label]]) => [value, label]);
  const kind = choice("Tasks", "kind", kinds, { also: { ...NOTHING_PICKED, task: null } });
  const [tally, tokens] = [el("p.tally"), tokensChoice()];
  const list = el("nav.card.list", { "aria-label": "Validation tasks", onkeydown: stepThroughLinks });
  const detail = el("div.opened");
  const [loadList, loadDetail] = [loadingInto(list), loadingInto(detail)];
  const content = el(
    "div.browser",
    {},
    el("search.controls", {}, from, to, kind, tally, tokens),
    list,
    detail,
  );
  const tooFew = emptyNote(
    "Nothing to compare yet",
    "This needs two validations. A run makes them when it has data.val.",
  );
  const node = el("div");
  let [pairs, shown] = [null, []];

  function showTally() {
    const countOf = (name) => pairs.filter(KINDS[name][1]).length;
    const part = (name, words) => [el("b", {}, asCount(countOf(name))), words];
    const unscored = countOf("unscored") > 0 && [", ", part("unscored", " not scored at both")];
    fill(tally, part("better", " better, "), part("worse", " worse, "), part("same", " the same"), unscored);
  }

  async function refresh(runs) {
    const run = chosenRun(runs);
    const state = readState();
    fill(node, run.validations.length < 2 ? tooFew : content);
    if (run.validations.length < 2) return;
    const momentOf = (key, index) =>
      run.validations.find((v) => momentKey(v) === key) ?? run.validations.at(index);
    const moments = [momentOf(state.from, 0), momentOf(state.to, -1)];
    const keys = moments.map(momentKey);
    noteState({ from: keys[0], to: keys[1] }); // or the next validation would replace what is being read
    const asReward = formatFor(
      run.validations.map((v) => v.reward_mean),
      undefined,
      6,
    );
    const options = run.validations.map((v) => [momentKey(v), `${asMoment(v)} (${asReward(v.reward_mean)})`]);
    [from, to].forEach((control, index) => control.sync(keys[index], options));
    const wanted = Object.hasOwn(KINDS, state.kind) ? state.kind : "";
    kind.sync(wanted);
    tokens.sync(run);
    await loadList([run.name, run.history, keys, wanted], async (signal) => {
      [pairs, shown] = [null, []];
      fill(tally);
      const tasks = await Promise.all(moments.map((moment) => tasksAt(source, run, moment, signal)));
      signal.throwIfAborted();
      pairs = pairTasks(tasks);
      shown = pairs.filter(KINDS[wanted][1]);
      showTally();
      return [
        shown.length ? shown.slice(0, MOST_ROWS).map(pairRow) : emptyNote("No such task"),
        shown.length > MOST_ROWS && emptyNote(`And ${asCount(shown.length - MOST_ROWS)} more`),
      ];
    });
    if (list.hasAttribute("aria-busy") || !list.isConnected) return;
    if (!pairs) return loadDetail(null, async () => null); // the list failed to load
    const task = readState().task ?? shown[0]?.task;
    const pair = pairs.find((each) => each.task === task);
    markOpenRow(list, "task", task);
    await loadDetail([run.name, run.history, keys, task, groupViewState()], async (signal) =>
      pair
        ? openPair({ source, runs, run, signal }, pair)
        : task && emptyNote("That task was not validated at these moments"),
    );
  }

  return { node, refresh };
}
