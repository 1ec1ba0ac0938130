// All that a person chooses lives in the URL's fragment, so that a link or a reload shows the same thing.

export const readState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const readList = (name) => readState()[name]?.split(",");

export function linkTo(changes) {
  const kept = Object.entries({ ...readState(), ...changes }).filter(
    ([, value]) => value != null && value !== "",
  );
  return `#${new URLSearchParams(kept)}`;
}

/** A link to another view, without this one's filters. */
export function linkAfresh(changes) {
  const { theme, run, hide, smooth, tokens, zoom, pin, ...filters } = readState();
  return linkTo({ ...Object.fromEntries(Object.keys(filters).map((name) => [name, null])), ...changes });
}

/** A change that the Back button undoes. */
export const changeState = (changes) => (location.hash = linkTo(changes));

/** For small changes, such as typing, that the Back button should not step through. */
export const amendState = (changes) => location.replace(linkTo(changes));

/** For what is already on the screen, and so needs no drawing. */
export const noteState = (changes) => history.replaceState(null, "", linkTo(changes));

/** What belongs to the open episodes, and goes when others open. */
export const NOTHING_PICKED = { pick: null, open: null };

export const chosenRun = (runs) => runs.find((run) => run.name === readState().run) ?? runs[0];
export const isHidden = (run) => Boolean(readList("hide")?.includes(encodeURIComponent(run.name)));
export const shownRuns = (runs) => runs.filter((run) => !isHidden(run));
