// What each metric is called and means. One that is not listed is still drawn, under its own name.
import { asNumber, asSeconds, asShare } from "./format.js";

const metric = (key, title, hint, format = asNumber) => ({ key, title, hint, format });

export const LEARNING_METRICS = [
  metric("entropy", "Entropy", "Nats a token. Near 0, it stops exploring"),
  metric("kl", "KL", "Distance from the reference model"),
  metric("teacher_kl", "KL to the teacher", "Nats a sampled token"),
  metric("logprob_gap", "Log-probability gap", "Between the sampler and the learner"),
  metric("no_signal_share", "Groups with no signal", "None of their calls has an advantage", asShare),
  metric("reply_tokens_mean", "Reply length", "Mean tokens of a call"),
  metric("grad_norm", "Gradient norm", "Before clipping"),
  metric("loss", "Loss", "Of the step's updates"),
  metric("value_loss", "Value loss", "The critic's error"),
  metric("clip_fraction", "Clipped tokens", "Their policy ratio left its range", asShare),
  metric("episodes_failed", "Failed episodes", "The agent raised, exited or ran out of time"),
  metric("episodes_unscored", "Unscored episodes", "Left out of training"),
  metric("groups_dropped", "Groups dropped", "Collected, but not trained on"),
  metric("stale_share", "Stale tokens", "Sampled by earlier weights", asShare),
];

export const SPEED_METRICS = [
  metric("step_s", "Step time", "Validation is left out", asSeconds),
  metric("tokens_per_s", "Tokens a second", "Sampled, over the whole step"),
  metric("tokens_per_pass", "Tokens a pass", "Gained by one sequence; above 1 with speculation"),
  metric("busy_share", "Model busy", "Sampling or learning", asShare),
  metric("peak_memory_gib", "Peak memory", "GiB, of the model process"),
];

export const TIME_PARTS = [
  ["sample_s", "Sampling"],
  ["learn_s", "Learning"],
  ["agent_wait_s", "Waiting for agents"],
  ["save_s", "Saving"],
  ["sync_s", "Sending weights"],
];

const SHOWN_ELSEWHERE = ["step", "reward_mean", "signal_share", ...TIME_PARTS.map(([key]) => key)];

export function minorMetrics(keys) {
  const listed = [...LEARNING_METRICS, ...SPEED_METRICS].map(({ key }) => key);
  const others = keys.filter((key) => !listed.includes(key) && !SHOWN_ELSEWHERE.includes(key));
  return others.filter((key) => !key.startsWith("scores/")).map((key) => metric(key, key, ""));
}
