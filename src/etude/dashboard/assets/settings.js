// Each run's settings, with those that differ first, and what its resumes changed.
import { swatch } from "./chart.js";
import { el, emptyNote, filledOnChange } from "./dom.js";
import { shownRuns } from "./state.js";

const asSetting = (value) => (value == null ? "–" : JSON.stringify(value));

function table(selector, headings, rows) {
  const line = ({ name, cells, differs }) =>
    el(
      differs ? "tr.differs" : "tr",
      {},
      el("th", { scope: "row" }, name),
      cells.map((cell) => el("td", {}, cell)),
    );
  const head = el(
    "thead",
    {},
    el(
      "tr",
      {},
      headings.map((heading) => el("th", {}, heading)),
    ),
  );
  return el("div.card", {}, el(selector, {}, head, el("tbody", {}, rows.map(line))));
}

/** A setting that may be a secret comes as a checksum. Runs with the same number have the same value. */
function hiddenCells(runs, name) {
  const checksums = [...new Set(runs.flatMap((run) => run.hidden?.[name] ?? []))];
  const label = (checksum) =>
    checksums.length > 1 ? `hidden value ${checksums.indexOf(checksum) + 1}` : "hidden";
  return runs.map(({ hidden }) => (!hidden ? "not recorded" : hidden[name] ? label(hidden[name]) : "–"));
}

function settingsTable(runs) {
  const namesIn = (field) => [...new Set(runs.flatMap((run) => Object.keys(run[field] ?? {})))];
  const rows = [
    ...namesIn("settings").map((name) => ({ name, cells: runs.map((run) => asSetting(run.settings[name])) })),
    ...namesIn("hidden").map((name) => ({ name, cells: hiddenCells(runs, name) })),
  ].map((row) => ({ ...row, differs: new Set(row.cells).size > 1 }));
  if (!rows.length) return emptyNote("No settings yet");
  const unknown = runs.filter((run) => !run.hidden).map((run) => run.name);
  return [
    unknown.length > 0 &&
      el(
        "p.absent",
        {},
        `An earlier Etude wrote ${unknown.join(", ")}, and kept no trace of agent.options or other settings that may hold secrets.`,
      ),
    table(
      "table",
      ["Setting", ...runs.map((run) => [swatch(run), run.name])],
      rows.sort((a, b) => b.differs - a.differs),
    ),
  ];
}

function changesTable(run) {
  const row = (change) => ({
    name: change.setting,
    cells: [
      change.step,
      ...("after" in change ? [change.before, change.after].map(asSetting) : ["hidden", "hidden"]),
    ],
  });
  const title = [swatch(run), `${run.name}: changed on resume`];
  return (
    run.changes.length > 0 &&
    table("table.resumes", [title, "After step", "From", "To"], run.changes.map(row))
  );
}

export function settingsView() {
  const node = el("div.settings");
  const show = filledOnChange(node);
  const refresh = (allRuns) => {
    const runs = shownRuns(allRuns);
    show(
      runs.map((run) => [run.name, run.settings, run.hidden, run.changes]),
      () => [runs.map(changesTable), settingsTable(runs)],
    );
  };
  return { node, refresh };
}
