// The frame around the views, and the poll that keeps a live run current.
import { browserView } from "./browser.js";
import { changesView } from "./changes.js";
import { swatch } from "./chart.js";
import { curvesView } from "./curves.js";
import { el, fill, filledOnChange } from "./dom.js";
import { asCount, asTime } from "./format.js";
import { settingsView } from "./settings.js";
import { openSource } from "./source.js";
import {
  amendState,
  changeState,
  chosenRun,
  isHidden,
  linkAfresh,
  NOTHING_PICKED,
  readState,
} from "./state.js";
import { isUnfinished, stateBadge } from "./summary.js";

const POLL_MS = 2000;
const RUN_COLORS = 12; // in theme.css. Further hues are a golden angle apart.
const VIEWS = [
  { name: null, label: "Curves", make: curvesView },
  { name: "episodes", label: "Episodes", make: browserView, oneRun: true },
  { name: "changes", label: "Before and after", make: changesView, oneRun: true },
  { name: "settings", label: "Settings", make: settingsView },
];

const dataSource = openSource();
let knownRuns = [];
let mounted = {};
let trouble = null;
let heardAt = null;
const [showHeader, showNotices] = ["top", "notice"].map((id) => filledOnChange(document.getElementById(id)));

const colorOf = (index) => (index < RUN_COLORS ? `var(--run-${index})` : `oklch(62% 0.12 ${index * 137.5})`);

/** When the page's data was last known to hold, unless that is now. */
function asOf() {
  const time = dataSource.live ? trouble && heardAt : knownRuns[0].written_at * 1000;
  return time ? asTime(new Date(time)) : null;
}

function runButton(run, view) {
  const on = view.oneRun ? run === chosenRun(knownRuns) : !isHidden(run);
  const hidden = knownRuns.filter((other) => (other === run ? on : isHidden(other)));
  const onclick = () =>
    view.oneRun
      ? changeState({ ...NOTHING_PICKED, run: run.name, group: null, from: null, to: null })
      : amendState({ hide: hidden.map(({ name }) => encodeURIComponent(name)).join() });
  const attributes = { "aria-pressed": String(on), "data-key": `run ${run.index}`, onclick };
  return el("button.run", attributes, swatch(run), el("span", {}, run.name), stateBadge(run));
}

function themeButton() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (readState().theme ?? system) === "dark" ? "light" : "dark";
  const onclick = () => amendState({ theme: other === system ? null : other });
  return el("button.theme", {
    "data-key": "theme",
    title: `Use the ${other} theme`,
    "aria-label": `Use the ${other} theme`,
    onclick,
  });
}

function notices() {
  const run = mounted.view?.oneRun && chosenRun(knownRuns);
  const unfinished = knownRuns.filter(isUnfinished);
  return [
    trouble && (heardAt ? `${trouble} This page is as of ${asOf()}, and keeps trying.` : trouble),
    !dataSource.live &&
      unfinished.length > 0 &&
      `This report was written on ${asOf()}, before the end of ${unfinished.map(({ name }) => name).join(", ")}. It does not update.`,
    run?.episodes_held < run?.episodes_in_run &&
      `This report has every reward, and the text of ${asCount(run.episodes_held)} of the run's ${asCount(run.episodes_in_run)} episodes.`,
    ...new Set(knownRuns.flatMap(({ notes }) => notes)),
  ].filter(Boolean);
}

const showNotice = () => showNotices(notices(), () => notices().map((text) => el("p", {}, text)));

function render() {
  const state = readState();
  const view = VIEWS.find(({ name }) => name === state.view) ?? VIEWS[0];
  document.documentElement.dataset.theme = state.theme ?? "";
  document.body.classList.toggle("stale", Boolean(trouble));
  if (!knownRuns.length) return showNotice();
  document.title = `${knownRuns.map((run) => run.name).join(", ")} · Etude`;
  // A run ends with a validation, whose hundreds of groups would otherwise head the list.
  const hasSteps = Boolean(chosenRun(knownRuns).metrics.step);
  const tab = (other) =>
    el(
      "a",
      {
        href: linkAfresh({ view: other.name, split: other.name === "episodes" && hasSteps ? "train" : null }),
        "data-key": other.label,
        "aria-current": other === view && "page",
      },
      other.label,
    );
  showHeader([location.hash, hasSteps, knownRuns.map((run) => [run.name, run.state.name])], () => [
    el("h1", {}, "Etude"),
    el("nav.tabs", { "aria-label": "Views" }, VIEWS.map(tab)),
    el(
      "div.runs",
      {},
      knownRuns.length > 1
        ? knownRuns.map((run) => runButton(run, view))
        : [el("span", {}, knownRuns[0].name), stateBadge(knownRuns[0])],
    ),
    themeButton(),
  ]);
  if (mounted.view !== view) {
    mounted = { view, ...view.make(dataSource) };
    fill(document.getElementById("view"), mounted.node);
    scrollTo(0, 0);
  }
  showNotice();
  mounted.refresh(knownRuns, asOf());
}

/** It draws after every answer, which also loads again whatever failed to load. */
async function poll() {
  if (document.hidden && knownRuns.length) return setTimeout(poll, POLL_MS);
  try {
    const answers = await dataSource.runs(knownRuns);
    const known = (name) => knownRuns.find((run) => run.name === name);
    knownRuns = answers.map((run, index) => ({ ...known(run.name), ...run, index, color: colorOf(index) }));
    [trouble, heardAt] = [null, Date.now()];
  } catch (error) {
    const isLost = error instanceof TypeError || error.name === "TimeoutError";
    trouble = isLost ? "The dashboard's server is not answering." : error.message;
  }
  if (dataSource.live) setTimeout(poll, POLL_MS);
  render();
}

addEventListener("hashchange", render);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input")) return;
  event.preventDefault();
  search.focus();
});
poll();
