// Where episodes that stand side by side first differ.
import { contentOf } from "./search.js";

/** The first index at which the lists differ or one of them ends. */
function commonLength([first, ...others], keyOf = (item) => item) {
  let index = 0;
  const agrees = (other) => index < other.length && keyOf(other[index]) === keyOf(first[index]);
  while (index < first.length && others.every(agrees)) index += 1;
  return index;
}

// The ids of tool calls are left out, since they differ where nothing else does.
const messageKey = (message) =>
  JSON.stringify([message.role, contentOf(message), message.tool_calls?.map((call) => call?.function)]);
const callKey = ({ role, repeats, added, reply }) =>
  JSON.stringify([role, repeats.messages, added.map(messageKey), reply]);

/** A reply as it is shown: its tokens' text, with any end marker, or else the recorded text. */
export const replyText = (call, withTokens) =>
  withTokens && call.tokens ? call.tokens.join("") : call.reply;

/**
 * `call` is the index of the first call that differs, and `where` is "messages", "reply", "end" if an episode
 * has no such call, or null if none has. That call's first `messages` are the same, and `at` is an index in
 * the text that differs.
 */
export function findDivergence(episodes, withTokens) {
  const lists = episodes.map(({ calls }) => calls).filter((calls) => calls.length);
  if (lists.length < 2) return null;
  const call = commonLength(lists, callKey);
  const calls = lists.map((each) => each[call]);
  if (!calls.every(Boolean)) return { call, where: calls.some(Boolean) ? "end" : null, messages: 0 };
  const messages = commonLength(
    calls.map((each) => each.messages),
    messageKey,
  );
  if (calls.every((each) => each.messages.length === messages))
    return {
      call,
      where: "reply",
      messages,
      at: commonLength(calls.map((each) => replyText(each, withTokens))),
    };
  const texts = calls.map((each) => each.messages[messages]?.content);
  const at = texts.every((text) => typeof text === "string") ? commonLength(texts) : undefined;
  return { call, where: "messages", messages, at };
}
