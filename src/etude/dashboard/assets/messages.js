// Messages as text and images, and which of them a reader has already seen.
import { el } from "./dom.js";
import { asText } from "./format.js";
import { Picture, picturesIn, pictureView } from "./images.js";
import { contentOf } from "./search.js";
import { textBlock, textLine } from "./text.js";

export const labelled = (kind, label, ...content) =>
  el(`div.part.${kind}`, {}, el("div.label", {}, textLine(label)), content);

export const toolCall = (call) =>
  labelled(
    "tool",
    `calls ${asText(call?.function?.name ?? "a tool")}`,
    textBlock(asText(call?.function?.arguments ?? call ?? "")),
  );

/** Any value of a task or an answer: its text, unless it is only images, and then its images. */
export function valueParts(value, options) {
  const pictures = picturesIn(value);
  const isOnlyImages = pictures.length > 0 && [value].flat().every((item) => item instanceof Picture);
  return [!isOnlyImages && textBlock(asText(value), options), pictures.map(pictureView)];
}

/** `differsAt` is an index in its content, if that is one text. */
export function messageParts(message, differsAt) {
  const { role, name, content, tool_calls } = message;
  const label = role === "tool" ? `tool result ${asText(name ?? "")}` : asText(role ?? "prompt");
  const parts = contentOf(message).map((part) => valueParts(part, { differsAt }));
  return [
    (Boolean(content) || !tool_calls?.length) && labelled(role === "tool" ? "tool" : "message", label, parts),
    (tool_calls ?? []).map(toolCall),
  ];
}

/** How many of its first messages an earlier call already shows, as its prompt or its reply. */
export function repeatedMessages(call, earlier) {
  const [, shared] = call.repeats.messages;
  const next = call.messages[shared];
  // Calls hold the same message object only where they agree on all that precedes it.
  const repliedWithNext = ({ messages, reply, content, tool_calls }) =>
    messages.at(-1) === call.messages[shared - 1] &&
    ([reply, content ?? reply].includes(next.content) || (tool_calls?.length && next.tool_calls?.length));
  return next?.role === "assistant" && earlier.some(repliedWithNext) ? shared + 1 : shared;
}
