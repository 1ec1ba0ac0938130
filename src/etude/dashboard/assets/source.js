// Where data comes from: the server, or the report's own file. Both answer the same three questions.
import { isImage, withPictures } from "./images.js";

const SEARCHED = ["episode_id", "task", "answer", "error", "messages", "reply", "reasoning", "tool_calls"];

async function ask(route, query, signal) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  const response = await fetch(`api/${route}?${new URLSearchParams(given)}`, { signal });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** A call arrives without the messages and tools that it repeats of an earlier one. */
function withWholeCalls(episode) {
  const calls = [];
  for (const call of episode.calls) {
    const [base, shared] = call.repeats.messages;
    const messages = [...(calls[base]?.messages.slice(0, shared) ?? []), ...call.messages];
    calls.push({ ...call, messages, tools: (calls[call.repeats.tools] ?? call).tools });
  }
  return { ...episode, calls };
}

const serverSource = {
  live: true,
  runs: (known) => ask("runs", { known: known.map((run) => run.version).join() }),
  episodes: (run, filter, signal) => ask("episodes", { run: run.name, ...filter }, signal),
  async group(run, step, group, signal) {
    const episodes = await ask("group", { run: run.name, step, group }, signal);
    const locate = (name) => `api/image?${new URLSearchParams({ run: run.name, name })}`;
    return withPictures(episodes, locate).map(withWholeCalls);
  },
};

function holds(value, needle) {
  if (typeof value === "string") return !isImage(value) && value.toLowerCase().includes(needle);
  return (
    value != null && typeof value === "object" && Object.values(value).some((item) => holds(item, needle))
  );
}

function passes(episode, { step, split, stage, outcome, min_reward, max_reward, text }) {
  const mentions = (record) => SEARCHED.some((name) => holds(record[name], text.toLowerCase()));
  return (
    (step == null || episode.step === Number(step)) &&
    (split == null || episode.split === split) &&
    (stage == null || episode.stage === stage) &&
    (outcome == null || episode.outcome === outcome) &&
    (min_reward == null || (episode.reward != null && episode.reward >= Number(min_reward))) &&
    (max_reward == null || (episode.reward != null && episode.reward <= Number(max_reward))) &&
    (text == null || [episode, ...episode.calls].some(mentions))
  );
}

function unpack(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index += 1) bytes[index] = binary.charCodeAt(index);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

function reportSource(packedRuns, packedEpisodes, packedImages) {
  let unpacked, images;
  async function newestFirst(run) {
    unpacked ??= unpack(packedEpisodes);
    return (await unpacked)[run.index].sort((a, b) => b.number - a.number);
  }
  return {
    live: false,
    runs: () => unpack(packedRuns),
    async episodes(run, filter) {
      const episodes = [];
      const seen = new Set();
      for (const episode of await newestFirst(run)) {
        if (episode.number >= (filter.before ?? Infinity) || !passes(episode, filter)) continue;
        seen.add(`${episode.step}/${episode.group_id}`);
        if (seen.size > filter.groups) return { episodes, next: episode.number + 1 };
        episodes.push(episode);
      }
      return { episodes, next: null };
    },
    async group(run, step, group) {
      const episodes = (await newestFirst(run)).filter((e) => e.step === Number(step) && e.group_id === group);
      const held = await (images ??= unpack(packedImages));
      const locate = (name) => held[name] && `data:image/${name.split(".")[1]};base64,${held[name]}`;
      return withPictures(episodes.reverse(), locate).map(withWholeCalls);
    },
  };
}

export function openSource() {
  const packed = document.getElementById("data").textContent;
  return packed ? reportSource(...packed.split(" ")) : serverSource;
}
