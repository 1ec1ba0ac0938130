// The first view: every run's curves, on shared axes.
import { LEARNING_METRICS, minorMetrics, SPEED_METRICS } from "./catalogue.js";
import { Chart } from "./chart.js";
import { isOn, toggle } from "./controls.js";
import { el, emptyNote, fill, filledOnChange } from "./dom.js";
import { asCount } from "./format.js";
import { changeState, linkAfresh, readState, shownRuns } from "./state.js";
import { runSummaries, runWarnings, timeBar } from "./summary.js";

const SMOOTHED_SHARE = 1 / 30; // of the steps that are shown

const seriesOf = (run, points, more) => ({ name: run.name, color: run.color, points, ...more });
const episodesOf = (run, split) => ({
  link: (step) => linkAfresh({ view: "episodes", run: run.name, split, step }),
});
const knownPoints = (points) => points.filter(([, value]) => value != null);
const columnPoints = (table, key) =>
  knownPoints((table[key] ?? []).map((value, row) => [table.step[row], value]));

/** A warm start and the untrained model share step 0, so the second is drawn as a level to beat. */
function validationSeries(run, valueOf) {
  const warmed = run.validations.some((v) => v.stage === "warm_start");
  const isLevel = (v) => warmed && v.stage === "untrained";
  const points = (wanted) => knownPoints(run.validations.filter(wanted).map((v) => [v.step, valueOf(v)]));
  const curve = points((v) => !isLevel(v));
  return curve.length
    ? [
        seriesOf(run, curve, episodesOf(run, "val")),
        seriesOf(run, points(isLevel), { name: "Untrained", dashed: true }),
      ]
    : [];
}

/** The steps that a set of charts shows. All their runs are smoothed over the same number of them. */
function axisOf(name, lastSteps) {
  const last = Math.max(1, ...lastSteps);
  const within = ([from, to]) => {
    const start = Math.max(0, Math.min(last - 1, Math.floor(from)));
    return [start, Math.max(start + 1, Math.min(last, Math.ceil(to)))];
  };
  const asked = readState()[name]?.match(/^(\d+)-(\d+)$/);
  const range = asked ? within(asked.slice(1).map(Number)) : [0, last];
  const onZoom = (wanted) => {
    const [from, to] = within(wanted ?? [0, last]);
    changeState({ [name]: from || to < last ? `${from}-${to}` : null });
  };
  const smooth = isOn("smooth") ? Math.round((range[1] - range[0]) * SMOOTHED_SHARE) : 0;
  return { range, onZoom, smooth, isZoomed: Boolean(asked) };
}

function axisNote({ range, onZoom, smooth, isZoomed }) {
  const reset = el("button.action", { onclick: () => onZoom(null) }, "Show all steps");
  return [
    el("span", {}, isZoomed ? `Steps ${range.map(asCount).join(" to ")}` : "Drag to zoom"),
    isZoomed && reset,
    smooth > 1 && el("span", {}, `Bold lines are means of the last ${smooth} steps`),
  ];
}

function chartSpecs(runs, axis, warmStartAxis) {
  const training = ({ key, ...about }) => ({
    ...about,
    ...axis,
    series: runs.map((run) => seriesOf(run, columnPoints(run.metrics, key), episodesOf(run, "train"))),
    smooth: key === "lr" ? 0 : axis.smooth,
  });
  const validation = (title, hint, valueOf) => {
    const series = runs.flatMap((run) => validationSeries(run, valueOf));
    const level = series.find((s) => s.dashed && s.points.length);
    if (level) level.legend = true;
    return { ...axis, title, hint, series, smooth: 0 };
  };
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))];
  const scores = keys.filter((key) => key.startsWith("scores/")).map((key) => key.slice("scores/".length));
  const allZero = ({ series }) => series.every((s) => s.points.every(([, value]) => value === 0));
  const learning = LEARNING_METRICS.map(training);
  return {
    rewards: [
      training({ key: "reward_mean", title: "Training reward", hint: "Mean of each step's episodes" }),
      validation("Validation reward", "Mean on held-out tasks", (v) => v.reward_mean),
    ].map((spec) => ({ ...spec, fitted: true })),
    learning: learning.filter((spec) => !allZero(spec)),
    scores: scores.flatMap((name) => [
      training({ key: `scores/${name}`, title: name, hint: "Training" }),
      validation(name, "Validation", (v) => v.scores?.[name]),
    ]),
    speed: SPEED_METRICS.map(training),
    warmStart: [
      ["loss", "Loss"],
      ["grad_norm", "Gradient norm"],
    ].map(([key, title]) => ({
      title,
      hint: "By supervised step",
      series: runs.map((run) => seriesOf(run, columnPoints(run.warm_start, key))),
      ...warmStartAxis,
    })),
    others: [...learning.filter(allZero), ...minorMetrics(keys).map(training)],
  };
}

/** Charts are kept between refreshes, so that a live run does not take the pointer's place away. */
function chartGrid(selector) {
  const node = el(selector);
  const charts = new Map();
  const show = (specs) => {
    const drawable = specs.map((spec) => ({ ...spec, series: spec.series.filter((s) => s.points.length) }));
    const cards = drawable
      .filter((spec) => spec.series.length)
      .map((spec) => {
        const key = `${spec.title}/${spec.hint}`;
        if (!charts.has(key)) charts.set(key, new Chart());
        return charts.get(key).show(spec);
      });
    fill(node, cards);
    (node.closest("section, details") ?? node).hidden = !cards.length;
  };
  return Object.assign(node, { show });
}

export function curvesView() {
  const grids = { rewards: chartGrid("div.charts.large") };
  const grid = (name) => (grids[name] = chartGrid("div.charts"));
  const section = (title, ...content) => el("section", {}, el("h2.heading", {}, title), content);
  const [summaries, warnings, times, nothing] = [
    "div.card.summaries",
    "div.warnings",
    "div.times",
    "div",
  ].map((s) => el(s));
  const [steps, warmStartSteps, smooth] = [el("p.axis"), el("p.axis"), toggle("Smooth", "smooth")];
  const showSummaries = filledOnChange(summaries);
  let drawn;
  const node = el(
    "div.curves",
    {},
    summaries,
    warnings,
    nothing,
    el("section", {}, el("div.heading", {}, el("h2", {}, "Reward"), steps, smooth), grids.rewards),
    section("Learning", grid("learning")),
    section(
      "Speed",
      el("figure.card.chart", {}, el("figcaption", {}, el("h3", {}, "Where the time goes")), times),
      grid("speed"),
    ),
    section("The scorer's other numbers", grid("scores")),
    el("section", {}, el("div.heading", {}, el("h2", {}, "Warm start"), warmStartSteps), grid("warmStart")),
    el("details", {}, el("summary.heading", {}, "Other metrics, and those that stay at 0"), grid("others")),
  );
  const refresh = (allRuns, asOf) => {
    const runs = shownRuns(allRuns);
    smooth.sync();
    summaries.hidden = !runs.length;
    const versions = runs.map((run) => run.version);
    showSummaries([versions, runs.map((run) => run.state), asOf], () => runSummaries(runs, asOf));
    if (drawn === (drawn = JSON.stringify([versions, location.hash]))) return;
    const lastOf = (table) => table.step?.at(-1) ?? 0;
    const axis = axisOf(
      "zoom",
      runs.flatMap((run) => [lastOf(run.metrics), run.validations.at(-1)?.step ?? 0]),
    );
    const warmStartAxis = axisOf(
      "warm_start_zoom",
      runs.map((run) => lastOf(run.warm_start)),
    );
    fill(steps, axisNote(axis));
    fill(warmStartSteps, axisNote(warmStartAxis));
    fill(
      warnings,
      runs.map((run) => runWarnings(run, allRuns.length > 1)),
    );
    fill(
      times,
      runs.map((run) => timeBar(run, allRuns.length > 1)),
    );
    for (const [name, specs] of Object.entries(chartSpecs(runs, axis, warmStartAxis)))
      grids[name].show(specs);
    const reason = runs.length
      ? ["No steps yet", "Curves start with the first step or validation."]
      : ["Every run is hidden"];
    fill(nothing, !node.querySelector(".plot") && emptyNote(...reason));
  };
  return { node, refresh };
}
