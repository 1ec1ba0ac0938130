// Where data comes from: the server, or the report's own file. Both answer the same four questions.
// A list of groups and a search may take a while, and call `onPart` with what they have so far.
import { withPictures } from "./images.js";
import { episodeMentions, patternOf } from "./search.js";

const EPISODES_KEPT = 32;
const ANSWER_MS = 30_000; // a tunnel that has died leaves a request open

async function ask(route, query, cancel) {
  const signal = AbortSignal.any([AbortSignal.timeout(ANSWER_MS), cancel].filter(Boolean));
  const given = Object.entries(query).filter(([, value]) => value != null);
  const response = await fetch(`api/${route}?${new URLSearchParams(given)}`, { signal });
  if (!response.ok) throw new Error(await response.text());
  const answer = await response.json();
  cancel?.throwIfAborted();
  return answer;
}

async function askInParts(route, query, signal, onPart) {
  for (let { before } = query, part; before !== null; before = part.next)
    onPart((part = await ask(route, { ...query, before }, signal)));
}

const asGroup = (group, isHeld = () => true) => ({
  ...group,
  key: `${group.step}/${group.group_id}`,
  episodes: group.episodes.map(([number, outcome, reward]) => ({
    number,
    outcome,
    reward,
    held: isHeld(number),
  })),
});

/** A call arrives with only the messages that it `added`, and without the tools of an earlier one. */
function asEpisode(stored, locateImage) {
  const calls = [];
  for (const call of stored.calls) {
    const [base, shared] = call.repeats.messages;
    const added = withPictures(call.messages, locateImage);
    const messages = [...(calls[base]?.messages.slice(0, shared) ?? []), ...added];
    calls.push({ ...call, messages, added, tools: (calls[call.repeats.tools] ?? call).tools });
  }
  const [task, answer] = withPictures([stored.task, stored.answer], locateImage);
  return { ...stored, task, answer, calls };
}

/** With a critic or a teacher, a step's episodes are stored again after its update, and before its metrics. */
export const isStoredAgain = ({ metrics }, step) =>
  Boolean(metrics.value_loss ?? metrics.teacher_kl) && step <= metrics.step.at(-1);

function serverSource() {
  const [lists, episodes] = [new Map(), new Map()];
  let searched = {}; // the latest whole search of a run
  return {
    live: true,
    runs: (known) => ask("runs", { known: known.map((run) => run.version).join() }),

    /** Only what is newer or older than the part that it has is asked for. */
    async groups(run, step, signal, onPart) {
      const key = JSON.stringify([run.name, step]);
      if (lists.get(key)?.history !== run.history) lists.set(key, { history: run.history, groups: [] });
      const [list, query] = [lists.get(key), { run: run.name, step }];
      const after = list.groups[0]?.episodes.at(-1).number;
      if (after) {
        const newer = [];
        await askInParts("groups", { ...query, after }, signal, (part) => newer.push(part.found));
        const newest = list.groups[0].episodes.at(-1).number; // another caller may have been quicker
        const fresh = newer.flat().filter((group) => group.episodes[0][0] > newest);
        list.groups = [...fresh.map((group) => asGroup(group)), ...list.groups];
      }
      await askInParts("groups", { ...query, before: after && list.before }, signal, ({ found, next }) => {
        const oldest = list.groups.at(-1)?.episodes[0].number ?? Infinity;
        const fresh = found.filter((group) => group.episodes[0][0] < oldest);
        Object.assign(list, {
          groups: [...list.groups, ...fresh.map((group) => asGroup(group))],
          before: next,
        });
        if (next) onPart?.(list.groups);
      });
      return list.groups;
    },

    /** The step of each episode that has the text, by its number. A repeat looks only in newer episodes. */
    async search(run, text, step, signal, onPart) {
      const key = JSON.stringify([run.name, run.history, text, step]);
      const { after, known } = searched.key === key ? searched : {};
      const steps = new Map(known);
      let newest;
      await askInParts("search", { run: run.name, text, step, after }, signal, ({ found, next, last }) => {
        newest ??= Math.max(0, last);
        for (const [number, itsStep] of Object.entries(found)) steps.set(Number(number), itsStep);
        if (next) onPart?.(steps);
      });
      if (step == null) searched = { key, after: newest, known: steps };
      return steps;
    },

    async episode(run, number, signal) {
      const key = JSON.stringify([run.name, run.history, number]);
      const kept = episodes.get(key);
      if (kept && kept.again === isStoredAgain(run, kept.episode.step)) return kept.episode;
      const stored = await ask("episode", { run: run.name, number }, signal);
      if (!stored) return null;
      const episode = asEpisode(
        stored,
        (name) => `api/image?${new URLSearchParams({ run: run.name, name })}`,
      );
      if (episodes.size >= EPISODES_KEPT) episodes.delete(episodes.keys().next().value);
      episodes.set(key, { episode, again: isStoredAgain(run, episode.step) });
      return episode;
    },
  };
}

function unpack(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index += 1) bytes[index] = binary.charCodeAt(index);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

function reportSource(packedRuns, ...packed) {
  let unpacking;
  async function unpackAll() {
    const [lists, stored, images] = await Promise.all(packed.map(unpack));
    const locate = (name) => images[name] && `data:image/${name.split(".")[1]};base64,${images[name]}`;
    return lists.map((groups, index) => {
      const episodes = new Map(stored[index].map((episode) => [episode.number, asEpisode(episode, locate)]));
      return { episodes, groups: groups.map((group) => asGroup(group, (number) => episodes.has(number))) };
    });
  }
  const contents = async (run) => (await (unpacking ??= unpackAll()))[run.index];
  const isAt = (step) => (record) => step == null || record.step === Number(step);
  return {
    live: false,
    runs: () => unpack(packedRuns),
    groups: async (run, step) => (await contents(run)).groups.filter(isAt(step)),
    episode: async (run, number) => (await contents(run)).episodes.get(number),
    async search(run, text, step) {
      const [episodes, pattern] = [[...(await contents(run)).episodes.values()], patternOf(text)];
      const found = episodes.filter(isAt(step)).filter((episode) => episodeMentions(episode, pattern));
      return new Map(found.map((episode) => [episode.number, episode.step]));
    },
  };
}

export function openSource() {
  const packed = document.getElementById("data").textContent;
  return packed ? reportSource(...packed.split(" ")) : serverSource();
}
