const MISSING = "–";
const DIGITS = { usual: 3, most: 12 }; // significant; past the most, two numbers differ only by rounding
const withMinus = (text) => text.replace(/^-/, "−");

/** Digits before the point are never dropped. */
export function asNumber(value, digits = DIGITS.usual) {
  if (value == null) return MISSING;
  const [size, rounded] = [Math.abs(value), Number(value.toPrecision(digits))];
  if (size && (size < 1e-3 || size >= 1e9)) return withMinus(rounded.toExponential());
  const shown = size >= 10 ** digits ? Math.round(value) : rounded;
  return withMinus((shown || 0).toLocaleString("en", { maximumFractionDigits: 16 }));
}

/** A format with enough digits to tell these values apart. */
export function formatFor(values, format = asNumber, most = DIGITS.most) {
  const distinct = (digits) => new Set(values.map((value) => format(value, digits))).size;
  const wanted = distinct(most);
  let digits = DIGITS.usual;
  while (distinct(digits) < wanted) digits += 1;
  return (value) => format(value, digits);
}

export const asExact = (value) => (value == null ? MISSING : withMinus(String(value)));
export const asCount = (value) => value.toLocaleString("en");
export const asSigned = (value) => (value > 0 ? "+" : "") + asNumber(value);
export const asShare = (value, digits) => (value == null ? MISSING : `${asNumber(value * 100, digits)}%`);
export const counted = (count, noun) => `${asCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const asTime = (date) => date.toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export function asDuration(seconds, digits) {
  if (seconds == null) return MISSING;
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${asNumber(seconds / size, digits)} ${unit}`;
}

export const asSeconds = (seconds, digits) => `${asNumber(seconds, digits)} s`;

export const asMoment = ({ stage, step }) =>
  ({ untrained: "Untrained", warm_start: "Warm start" })[stage] ?? `Step ${step}`;

export const total = (values) => values.reduce((sum, value) => sum + (value ?? 0), 0);

export function mean(values) {
  const known = values.filter((value) => value != null);
  return known.length ? total(known) / known.length : null;
}

export const meanReward = (episodes) => mean(episodes.map(({ reward }) => reward));

/** Compares in either direction, with null last in both. */
export const byValue = (valueOf, direction) => (a, b) =>
  (valueOf(a) == null) - (valueOf(b) == null) || direction * (valueOf(a) - valueOf(b));
