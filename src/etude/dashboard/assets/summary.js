// Each run's state and main figures, its warnings, and where its time goes.
import { TIME_PARTS } from "./catalogue.js";
import { swatch } from "./chart.js";
import { el } from "./dom.js";
import {
  asCount,
  asDuration,
  asExact,
  asMoment,
  asNumber,
  asShare,
  asSigned,
  counted,
  formatFor,
  mean,
  total,
} from "./format.js";
import { linkAfresh } from "./state.js";

const RECENT_STEPS = 10;

const recent = (run, name) => (run.metrics[name] ?? []).slice(-RECENT_STEPS);

const figure = (label, value, detail) =>
  el("div", {}, el("dt", {}, label), el("dd", {}, value), el("dd.detail", {}, detail));

export const asChange = (change) =>
  el(
    `span.change${change > 0 ? ".up" : change < 0 ? ".down" : ""}`,
    { title: asExact(change) },
    asSigned(change),
  );

export const isUnfinished = ({ state }) => ["starting", "training", "stalled"].includes(state.name);

export const stateBadge = ({ state }) => el("span.badge.state", { "data-state": state.name }, state.name);

/** `asOf` is given if the state may no longer hold. */
function stateLine(run, asOf) {
  const { name, step, steps, seconds_left, doing, cause, logs } = run.state;
  const lastChange = run.changes.at(-1);
  return [
    el(
      "p.progress",
      {},
      stateBadge(run),
      isUnfinished(run) && asOf && el("span.caution", {}, `as of ${asOf}`),
      el("b", {}, `Step ${asCount(step)}`, steps != null && ` of ${asCount(steps)}`),
      steps > 0 && el("progress", { value: step, max: steps, "aria-label": "Steps" }),
      seconds_left > 0 && el("span", {}, `${asDuration(seconds_left, 2)} left`),
      doing && el("span.doing", {}, doing),
      lastChange &&
        el(
          "a",
          { href: linkAfresh({ view: "settings" }) },
          `Settings changed after step ${asCount(lastChange.step)}`,
        ),
    ),
    cause && el("p.cause", { "data-state": name }, cause),
    name !== "finished" && el("p.logs", {}, "Logs: ", el("code", {}, logs)),
  ];
}

function validationFigures({ validations, best, settings }, asReward) {
  const [start, last] = [validations.findLast((v) => v.step === 0), validations.at(-1)];
  const whyNone = settings.run_dir == null || settings["data.val"] ? "none yet" : "not in this run";
  if (!last) return [figure("Validation", asNumber(null), whyNone), figure("Best", asNumber(null), "")];
  const earlier = validations.filter((v) => v.step === 0 && v !== last);
  const gain = start?.comparable &&
    start !== last && [asChange(last.reward_mean - start.reward_mean), el("small", {}, "by RL")];
  const before = earlier.map((v, index) => [
    index > 0 && ", ",
    `${asMoment(v).toLowerCase()} `,
    asReward(v.reward_mean),
  ]);
  return [
    figure(
      "Validation",
      [asReward(last.reward_mean), gain],
      before.length ? before : asMoment(last).toLowerCase(),
    ),
    figure(
      "Best",
      asReward(best?.reward),
      best && `${asMoment(best).toLowerCase()}${best.saved ? "" : ", not saved"}`,
    ),
  ];
}

function runSummary(run, asReward, asOf) {
  const column = (name) => run.metrics[name] ?? [];
  const [scored, failed, unscored] = ["scored", "failed", "unscored"].map((o) =>
    total(column(`episodes_${o}`)),
  );
  const { "model.path": model, "train.algorithm": algorithm } = run.settings;
  const about = [model?.split("/").at(-1), algorithm?.toUpperCase()].filter(Boolean).join(" · ");
  return el(
    "div.summary",
    {},
    el(
      "div.identity",
      {},
      el("h2", {}, swatch(run), el("span", {}, run.name)),
      el("p", { title: model }, about),
    ),
    el("div.status", {}, stateLine(run, asOf)),
    el(
      "dl",
      {},
      figure(
        "Training reward",
        asReward(mean(recent(run, "reward_mean"))),
        `last ${counted(recent(run, "step").length, "step")}`,
      ),
      validationFigures(run, asReward),
      figure(
        "Episodes",
        asCount(scored + failed + unscored),
        `${asCount(failed)} failed, ${asCount(unscored)} unscored`,
      ),
      figure(
        "Step time",
        asDuration(mean(recent(run, "step_s"))),
        `${asDuration(total(column("step_s")))} in all`,
      ),
    ),
  );
}

export function runSummaries(runs, asOf) {
  const rewards = runs.flatMap((run) => [
    mean(recent(run, "reward_mean")),
    run.best?.reward,
    ...run.validations.filter((v) => v.step === 0 || v === run.validations.at(-1)).map((v) => v.reward_mean),
  ]);
  const format = formatFor(rewards, asNumber, 6);
  const asReward = (reward) => el("span", { title: asExact(reward) }, format(reward));
  return runs.map((run) => runSummary(run, asReward, asOf));
}

export const runWarnings = (run, named) =>
  run.warnings.map(({ title, text }) =>
    el("div.warning", {}, el("strong", {}, named ? `${run.name}: ${title}` : title), el("p", {}, text)),
  );

export function timeBar(run, named) {
  const parts = TIME_PARTS.map(([key, name], index) => ({
    name,
    seconds: total(run.metrics[key] ?? []),
    color: `var(--part-${index})`,
  })).filter((part) => part.seconds > 0);
  const all = total(parts.map((part) => part.seconds));
  if (!all) return null;
  return el(
    "div.time",
    {},
    el(
      "div.bar",
      {},
      parts.map((p) => el("i", { "--color": p.color, "--share": p.seconds / all })),
    ),
    el(
      "div.legend",
      {},
      named && el("b", {}, run.name),
      parts.map((p) =>
        el("span", {}, swatch(p), p.name, el("b", {}, asShare(p.seconds / all)), asDuration(p.seconds)),
      ),
    ),
  );
}
