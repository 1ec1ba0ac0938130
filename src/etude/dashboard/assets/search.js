// What a search finds. The server's `store/search.py` follows the same rules.
import { asText } from "./format.js";
import { Picture } from "./images.js";
import { readState } from "./state.js";

const SPACE = /[\p{White_Space}\x1c-\x1f]+/u; // as in Python's `split`

/** Equates what Python's `casefold` does. A pattern's `i` flag would miss ß and ss. */
const withoutCase = (text) => text.replace(/[^ı]+/g, (part) => part.toLowerCase().toUpperCase());

/** For text without case. It ignores the kind and amount of white space. Null if there is nothing to find. */
export function patternOf(text = readState().text ?? "") {
  const escaped = withoutCase(text).replace(/[$()*+./?[\\\]^{|}]/g, "\\$&");
  const words = escaped.split(SPACE).filter(Boolean);
  return words.length ? new RegExp(words.join(SPACE.source), "gu") : null;
}

/** The start and stop of each match in the text itself, which may be shorter than it is without case. */
export function* placesFound(text, pattern = patternOf()) {
  let [place, folded] = [0, 0];
  function placeAfter(index) {
    while (folded <= index) folded += withoutCase(text[place++]).length;
    return place;
  }
  for (const { index, 0: found } of pattern ? withoutCase(text).matchAll(pattern) : [])
    yield [placeAfter(index) - 1, placeAfter(index + found.length - 1)];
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
  return Boolean(pattern) && texts.some((text) => withoutCase(text).search(pattern) >= 0);
}

export const messageMentions = (message, pattern) =>
  mentions([...contentOf(message), ...called(message)], pattern);

export const callMentions = (call, pattern) =>
  mentions([call.reply, call.reasoning, ...called(call)], pattern) ||
  call.added.some((message) => messageMentions(message, pattern));

export const episodeMentions = ({ episode_id, task, answer, error, calls }, pattern) =>
  mentions([episode_id, ...Object.values(task), answer, error], pattern) ||
  calls.some((call) => callMentions(call, pattern));
