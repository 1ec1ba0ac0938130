// The arithmetic of a chart. A point is [x, y].

/** About `count` round values that cover the range. */
export function roundTicks(low, high, count, wholeOnly = false) {
  if (high - low <= Math.abs(high) * 1e-9) {
    const margin = wholeOnly ? 1 : Math.abs(high) / 2 || 1;
    [low, high] = [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  }
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const round = [1, 2, 5, 10].map((m) => m * power).find((size) => size >= (high - low) / count);
  const gap = wholeOnly ? Math.max(1, round) : round;
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

export const scale = (from, to, start, end) => (value) =>
  start + ((value - from) / (to - from)) * (end - start);

/** The mean of each point's last `steps` steps. It never looks ahead, so runs that start alike are drawn alike. */
export function smoothed(points, steps) {
  let [first, sum] = [0, 0];
  return points.map(([x, y], index) => {
    sum += y;
    while (points[first][0] <= x - steps) sum -= points[first++][1];
    return [x, sum / (index - first + 1)];
  });
}

/** The points in the range, and the one on each side to which the line leads. */
export function reaching(points, [from, to]) {
  const after = points.findIndex(([x]) => x >= to);
  return points.slice(
    Math.max(
      0,
      points.findLastIndex(([x]) => x <= from),
    ),
    after < 0 ? undefined : after + 1,
  );
}

/** Of each column of pixels, the first, lowest, highest and last: the same picture, with its spikes. */
export function thinned(points, columnOf) {
  const kept = [];
  for (let start = 0, stop = 0; start < points.length; start = stop) {
    let [low, high] = [start, start];
    for (; stop < points.length && columnOf(points[stop][0]) === columnOf(points[start][0]); stop += 1) {
      if (points[stop][1] < points[low][1]) low = stop;
      if (points[stop][1] > points[high][1]) high = stop;
    }
    for (const index of new Set([start, Math.min(low, high), Math.max(low, high), stop - 1]))
      kept.push(points[index]);
  }
  return kept;
}

export function leastBy(items, costOf) {
  let [best, least] = [null, Infinity];
  for (const item of items) if (costOf(item) < least) [best, least] = [item, costOf(item)];
  return best;
}
