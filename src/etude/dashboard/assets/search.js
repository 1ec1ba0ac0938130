// What a search finds. The server's `store/search.py` follows the same rules.
import { asText } from "./format.js";
import { Picture } from "./images.js";
import { readState } from "./state.js";

/** It ignores case, and the kind and amount of white space. Null if there is nothing to look for. */
export function patternOf(text = readState().text) {
  const words = text?.match(/\S+/g)?.map((word) => word.replace(/[$()*+./?[\\\]^{|}]/g, "\\$&"));
  return words ? new RegExp(words.join("\\s+"), "giu") : null;
}

function stringsIn(value) {
  if (value == null || value instanceof Picture) return [];
  return typeof value === "object" ? Object.values(value).flatMap(stringsIn) : [String(value)];
}

const called = ({ tool_calls }) =>
  (tool_calls ?? []).flatMap((c) => [c?.function?.name, c?.function?.arguments]);

/** A message's content as a list of texts, images and other values. */
export const contentOf = ({ content }) =>
  Array.isArray(content)
    ? content.map((part) => part?.text ?? part?.image_url?.url ?? part)
    : [content ?? ""];

function mentions(values, pattern) {
  const asShown = (value) => (value == null || value instanceof Picture ? [] : [asText(value)]);
  const texts = values.flatMap((value) =>
    typeof value === "string" ? value : [...asShown(value), ...stringsIn(value)],
  );
  return Boolean(pattern) && texts.some((text) => text.search(pattern) >= 0);
}

export const messageMentions = (message, pattern) =>
  mentions([...contentOf(message), ...called(message)], pattern);

export const callMentions = (call, pattern) =>
  mentions([call.reply, call.reasoning, ...called(call)], pattern) ||
  call.added.some((message) => messageMentions(message, pattern));

export const episodeMentions = ({ episode_id, task, answer, error, calls }, pattern) =>
  mentions([episode_id, ...Object.values(task), answer, error], pattern) ||
  calls.some((call) => callMentions(call, pattern));
