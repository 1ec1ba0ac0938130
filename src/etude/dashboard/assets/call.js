// One model call: what it was sent, and what it said.
import { replyText } from "./divergence.js";
import { el } from "./dom.js";
import { asCount, asExact, asShare, asSigned, asText, counted, mean, total } from "./format.js";
import { labelled, messageParts, repeatedMessages, toolCall } from "./messages.js";
import { messageMentions, patternOf } from "./search.js";
import { readState } from "./state.js";
import { LONG, textBlock, textLine } from "./text.js";

const EXCERPT = /^.{0,140}/su;
const NO_TOKENIZER =
  "One square for each token. Their text needs the model's tokenizer.json on this machine.";

export const showsTokens = () => readState().tokens !== "off";

export const hasTeacher = (call) => call.teacher_log_ratios?.length > 0;

/** The tokens from `first` up to `last` are one character or more. */
function tokenElement(call, first, last, content) {
  const probability = Math.exp(total(call.logprobs.slice(first, last)));
  const signal = hasTeacher(call) ? -total(call.teacher_log_ratios.slice(first, last)) : null;
  const title = `Probability ${asShare(probability)}${signal == null ? "" : `; teacher's signal ${asSigned(signal)}`}`;
  if (signal == null || readState().tokens !== "teacher")
    return el("span.token", { "--shade": (1 - probability).toFixed(2), title }, content);
  const shade = (1 - Math.exp(-Math.abs(signal))).toFixed(2);
  return el(`span.token.${signal < 0 ? "discouraged" : "encouraged"}`, { "--shade": shade, title }, content);
}

function tokenSpans(call) {
  let [first, stop] = [0, 0];
  return call.tokens.flatMap((text, index) => {
    if (!text) return []; // part of a character, which the next token completes
    const [from, start] = [first, stop];
    [first, stop] = [index + 1, stop + text.length];
    return { start, stop, wrap: (content) => tokenElement(call, from, index + 1, content) };
  });
}

function replyParts(call, differsAt = -1) {
  const kind = call.advantage || hasTeacher(call) ? "reply.trained" : "reply";
  const [text, byToken] = [replyText(call, showsTokens()), showsTokens() && call.tokens];
  const spans = byToken ? tokenSpans(call) : [];
  const block = (from, to, limits) =>
    textBlock(text.slice(from, to), {
      tokens: spans.map((span) => ({ ...span, start: span.start - from, stop: span.stop - from })),
      differsAt: differsAt - from,
      limits,
    });
  const reasoningAt = call.reasoning ? text.indexOf(call.reasoning) : -1;
  const answerAt = reasoningAt < 0 ? 0 : reasoningAt + call.reasoning.length;
  const squares = () => call.logprobs.map((_, index) => tokenElement(call, index, index + 1));
  return [
    call.reasoning &&
      labelled(`${kind}.reasoning`, "reasoning", answerAt ? block(0, answerAt) : textBlock(call.reasoning)),
    labelled(
      kind,
      "reply",
      block(answerAt, text.length, LONG),
      showsTokens() && !byToken && el("div.strip", { title: NO_TOKENIZER }, squares()),
    ),
    (call.tool_calls ?? []).map(toolCall),
  ];
}

export const advantageBadge = (advantage, label = "advantage") =>
  el(
    `span.badge${advantage > 0 ? ".up" : advantage < 0 ? ".down" : ""}`,
    { title: asExact(advantage) },
    `${label} ${asSigned(advantage)}`,
  );

/** With no advantage a call is usually skipped, or learns from its teacher alone. */
function trainingBadge(call) {
  if (call.advantage == null) return el("span.badge", {}, "not trained");
  return call.advantage ? advantageBadge(call.advantage, "trained") : !hasTeacher(call) && advantageBadge(0);
}

/** Its content is made when it first opens. */
function disclosure(selector, summary, content, attributes) {
  const details = el(selector, attributes, summary);
  const show = () =>
    details.open && details.childNodes.length === 1 && details.append(el("div", {}, content()));
  details.addEventListener("toggle", show);
  show();
  return details;
}

function callBody(call, earlier, divergence) {
  const { where, messages: same = 0, at } = divergence ?? {};
  const seen = repeatedMessages(call, earlier);
  const repeated = Math.max(seen, earlier.length ? 0 : same);
  const hidden = call.messages.slice(0, repeated);
  const label = earlier.length
    ? counted(repeated, "earlier message")
    : `${counted(repeated, "message")}, the same in each`;
  const open = hidden.slice(seen).some((message) => messageMentions(message, patternOf()));
  const behind = (summary, content, open) =>
    disclosure("details.part", el("summary", {}, summary), content, { open });
  return [
    call.tools?.length > 0 &&
      behind(`${counted(call.tools.length, "tool")} offered`, () => textBlock(asText(call.tools))),
    repeated > 0 && behind(label, () => hidden.map((message) => messageParts(message)), open),
    call.messages
      .slice(repeated)
      .map((message, index) =>
        messageParts(message, where === "messages" && repeated + index === same ? at : undefined),
      ),
    replyParts(call, where === "reply" ? at : undefined),
  ];
}

/** `divergence` is given if it lies in this call. */
export function callCard(episode, index, divergence, open, onclick) {
  const call = episode.calls[index];
  const [first] = call.tool_calls ?? [];
  const excerpt = first?.function
    ? `${first.function.name} ${first.function.arguments}`
    : (call.content ?? call.reply);
  const summary = el(
    "summary",
    { onclick },
    el("h4", {}, el("span.ordinal", {}, index + 1), call.role),
    el("span.excerpt", {}, textLine(excerpt.match(EXCERPT)[0])),
    episode.split === "train" && trainingBadge(call),
    hasTeacher(call) && advantageBadge(-mean(call.teacher_log_ratios), "teacher's signal"),
    Boolean(call.reward) &&
      el("span.badge", { title: asExact(call.reward) }, `reward ${asSigned(call.reward)}`),
    call.finish_reason === "length" && el("span.badge.caution", {}, "cut off"),
    call.aborted && el("span.badge.caution", {}, "aborted"),
    el(
      "span.size",
      { title: "Prompt and reply tokens" },
      `${asCount(call.prompt_tokens)} + ${asCount(call.logprobs.length)}`,
    ),
  );
  const body = () => callBody(call, episode.calls.slice(0, index), divergence);
  return disclosure("details.call", summary, body, { open, "data-call": index });
}
