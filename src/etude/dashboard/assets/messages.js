// Messages as text and images, and which of them a reader has already seen.
import { el, fill } from "./dom.js";
import { asText, counted } from "./format.js";
import { Picture, picturesIn, pictureView } from "./images.js";

const FOLD = { lines: 12, characters: 900, head: 3, tail: 5 };

/** Long text keeps its start and its end, where a prompt has its question. */
export function folded(text) {
  const lines = text.split("\n");
  const node = el("div.text", { dir: "auto" }, text);
  if (lines.length <= FOLD.lines && text.length <= FOLD.characters) return node;
  const head = lines.slice(0, FOLD.head).join("\n").slice(0, 240);
  const tail = lines.slice(-FOLD.tail).join("\n").slice(-360);
  const onclick = () => {
    fill(node, text);
    node.tabIndex = -1;
    node.focus({ preventScroll: true });
  };
  const hidden = counted(text.length - head.length - tail.length, "more character");
  fill(node, head, el("button.unfold", { onclick }, hidden), tail);
  return node;
}

export const labelled = (kind, label, ...content) =>
  el(`div.part.${kind}`, {}, el("div.label", {}, label), content);

export const toolCall = (call) =>
  labelled(
    "tool",
    `calls ${asText(call?.function?.name ?? "a tool")}`,
    folded(asText(call?.function?.arguments ?? call ?? "")),
  );

/** Any value of a task or an answer: its text, unless it is only images, and then its images. */
export function valueParts(value) {
  const pictures = picturesIn(value);
  const isOnlyImages = pictures.length > 0 && [value].flat().every((item) => item instanceof Picture);
  return [!isOnlyImages && folded(asText(value)), pictures.map(pictureView)];
}

function contentParts(content) {
  if (!Array.isArray(content)) return valueParts(content ?? "");
  return content.map((part) => valueParts(part?.text ?? part?.image_url?.url ?? part));
}

export function messageParts({ role, name, content, tool_calls }) {
  const label = role === "tool" ? `tool result ${asText(name ?? "")}` : asText(role ?? "prompt");
  return [
    (Boolean(content) || !tool_calls?.length) &&
      labelled(role === "tool" ? "tool" : "message", label, contentParts(content)),
    (tool_calls ?? []).map(toolCall),
  ];
}

function commonLength(some, others) {
  const differing = some.findIndex((item, index) => JSON.stringify(item) !== JSON.stringify(others[index]));
  return differing < 0 ? some.length : differing;
}

export function sharedMessages(episodes) {
  const [first, ...others] = episodes.flatMap(({ calls }) => (calls.length ? [calls[0].messages] : []));
  return others.length ? Math.min(...others.map((messages) => commonLength(first, messages))) : 0;
}

/** How many of its first messages an earlier call already shows, as its prompt or its reply. */
export function repeatedMessages(call, earlier) {
  const [, shared] = call.repeats.messages;
  const next = call.messages[shared];
  // Calls hold the same message object only where they agree on all that precedes it.
  const repliedWithNext = ({ messages, reply, tool_calls }) =>
    messages.at(-1) === call.messages[shared - 1] &&
    (next.content === reply || (tool_calls?.length && next.tool_calls?.length));
  return next?.role === "assistant" && earlier.some(repliedWithNext) ? shared + 1 : shared;
}
