
// The plot of one group's rows against their sizes. It is drawn here because it follows the filters.

const PLOT = { height: 320, left: 58, right: 8, top: 8, bottom: 40 };
const [MOST_NAMES, MOST_DOTS] = [40, 500];
const shape = (tag, ...rest) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
const segment = (x1, y1, x2, y2, kind = "") => shape("line", { x1, y1, x2, y2, class: kind });

// Maps values to pixels from `start` to `end`, with round values for ticks.
function scale(values, start, end, log, count) {
  const along = log ? Math.log10 : (value) => value;
  let [low, high] = [Math.min, Math.max].map((pick) => along(values.reduce((a, b) => pick(a, b))));
  const margin = (high - low) * 0.1 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low - margin, high + margin];
  const [least, most] = log ? [10 ** low, 10 ** high] : [low, high];
  const sequence = (first, step, last) => Array.from({ length: Math.min(Math.floor((last - first) / step) + 1, 99) }, (_, at) => first + at * step);
  let ticks;
  if (log && high - low > 1) {
    const within = (high - low) * 3 <= count ? [1, 2, 5] : (high - low) * 2 <= count ? [1, 3] : [1];
    const powers = sequence(Math.floor(low), Math.ceil((high - low) / count), high);
    ticks = powers.flatMap((power) => within.map((digit) => digit * 10 ** power));
  } else {
    const rough = (most - least) / count;
    const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((one) => one >= rough);
    ticks = sequence(Math.floor(least / step) * step, step, most);
  }
  return {
    at: (value) => start + ((along(Math.min(Math.max(value, least), most)) - low) / (high - low)) * (end - start),
    ticks: ticks.filter((tick) => tick >= least && tick <= most).map((tick) => Number(tick.toPrecision(8))),
  };
}

// Gives each point that has room a `box` for its name: the nearest that covers nothing and is beside no other dot.
function placeNames(points, width, higher) {
  const overlaps = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const around = ({ x, y }, reach) => ({ left: x - reach, right: x + reach, top: y - reach, bottom: y + reach });
  const ruler = document.createElement("canvas").getContext("2d");
  const taken = [];
  for (const point of points.slice(0, MOST_NAMES)) {
    ruler.font = `${point.leads ? 600 : 400} 12px ${getComputedStyle(document.body).fontFamily}`;
    const length = ruler.measureText(visible(point.name)).width;
    const near = points.filter((other) => other !== point && Math.abs(other.y - point.y) < 100 && Math.abs(other.x - point.x) < length + 100);
    const inTheWay = near.filter((other) => Math.hypot(other.x - point.x, other.y - point.y) > 9).map((other) => around(other, 5));
    // Nothing lies beyond the front, so its names go there.
    const sides = point.leads ? [180, 145, 115, -35, 35, -145, -65, 65, 0] : [0, 180, -35, 35, -145, 145, -65, 65, -115, 115];
    search: for (const distance of [8, 20, 34, 52, 76]) {
      for (const degrees of sides.map((side) => (higher ? -side : side))) {
        const [dx, dy] = [Math.cos, Math.sin].map((part) => distance * part((degrees * Math.PI) / 180));
        const [left, top] = [point.x + dx - (dx < 0) * length, point.y + dy - 7 + 6 * Math.sign(Math.round(dy))];
        const box = { left, right: left + length, top, bottom: top + 14 };
        if (left < PLOT.left || box.right > width || top < 0 || box.bottom > PLOT.height - PLOT.bottom) continue;
        if (taken.some((other) => overlaps(box, other)) || near.some((other) => overlaps(box, around(other, 10)))) continue;
        const path = [];
        for (let gone = 10; gone < distance; gone += 3) path.push(around({ x: point.x + (dx * gone) / distance, y: point.y + (dy * gone) / distance }, 1));
        if (path.some((step) => [...taken, ...inTheWay].some((other) => overlaps(step, other)))) continue;
        Object.assign(point, { box, pointer: distance > 8 && [point.x + dx, point.y + dy] });
        taken.push({ ...box, left: left - 4, right: box.right + 4 }, ...path);
        break search;
      }
    }
  }
}

function drawPlot(rows, measure, open) {
  const { name, higher, log: wantsLog } = board.measures[measure];
  byId("plot-title").textContent = visible(`${name} against size`);
  const width = byId("drawing").clientWidth;
  if (!byId("chart").open || !width) return;
  const all = rows.map((row) => {
    const [words, , , , value, low, high] = row.figures[measure];
    const run = row.tag.match(/^run [\d.]+/)?.[0];
    return { row, words, value, ends: low === null || high === null ? [] : [low, high], name: run ? `${row.scheme}, ${run}` : row.scheme };
  });
  const log = wantsLog && all.every(({ value }) => value >= 0) && all.some(({ value }) => value > 0);
  const [points, zeros] = [true, false].map((drawn) => all.filter(({ value }) => (!log || value > 0) === drawn));
  const heights = points.flatMap(({ value, ends }) => [value, ...ends]).filter((value) => !log || value > 0);
  const x = scale(points.map(({ row }) => row.bytes / 1e6), PLOT.left + 36, width - PLOT.right, true, Math.max(width / 110, 4));
  const y = scale(heights, PLOT.height - PLOT.bottom, PLOT.top, log, 8);

  const cost = ({ value }) => (higher ? -value : value);
  let best = null;
  for (const point of points.sort((a, b) => a.row.bytes - b.row.bytes || cost(a) - cost(b))) {
    const leads = !best || cost(point) < cost(best) || (cost(point) === cost(best) && point.row.bytes === best.row.bytes);
    if (leads) best = point;
    Object.assign(point, { leads, x: x.at(point.row.bytes / 1e6), y: y.at(point.value) });
  }
  const steps = points.filter(({ leads }) => leads).map((point, at) => (at ? `H${point.x}V${point.y}` : `M${point.x},${point.y}`));
  const omitted = points.sort((a, b) => b.leads - a.leads || cost(a) - cost(b)).splice(MOST_DOTS).length;
  placeNames(points, width, higher);

  const mark = (point) => {
    const { row, box, ends, pointer } = point;
    const node = shape(
      "g",
      { class: point.leads ? "point leader" : "point" },
      shape("title", {}, `${point.name}: ${row.size}, ${name} ${point.words}`),
      ends.length > 0 && segment(point.x, y.at(ends[0]), point.x, y.at(ends[1])),
      pointer && segment(point.x, point.y, ...pointer, "pointer"),
      shape("circle", { cx: point.x, cy: point.y, r: 4 }),
      box && shape("text", { x: box.left, y: box.bottom - 3 }, point.name),
    );
    node.addEventListener("click", () => open(row));
    return node;
  };
  const floor = PLOT.height - PLOT.bottom;
  const words = (attributes, content) => shape("text", { "text-anchor": "middle", ...attributes }, content);
  const drawing = shape(
    "svg",
    { width, height: PLOT.height, role: "img", "aria-label": byId("plot-title").textContent },
    x.ticks.flatMap((tick) => [segment(x.at(tick), PLOT.top, x.at(tick), floor, "grid"), words({ x: x.at(tick), y: floor + 16 }, number(tick))]),
    y.ticks.flatMap((tick) => [
      segment(PLOT.left, y.at(tick), width - PLOT.right, y.at(tick), "grid"),
      words({ x: PLOT.left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, number(tick)),
    ]),
    words({ x: (PLOT.left + width) / 2, y: PLOT.height - 4 }, "size, MB (log scale)"),
    shape("path", { class: "steps", d: steps.join("") }),
    points.reverse().map(mark),
  );
  byId("drawing").replaceChildren(drawing);
  const listed = zeros.slice(0, 3).map((point) => `${point.name} (${point.row.size})`).join(", ") + (zeros.length > 3 ? " and more" : "");
  byId("plot-caption").textContent = visible(
    `Better is ${higher ? "up" : "down"} and to the left. Filled dots are the Pareto front of the rows drawn, by the measured ` +
      `values; bars are 95% intervals. A dot opens its row.${log ? ` ${name} is on a log scale` : ""}` +
      `${zeros.length ? `, which has no place for the 0 of ${listed}` : ""}${log ? "." : ""}` +
      (omitted ? ` ${whole(omitted)} more rows have no dot: narrow the filters to see them.` : ""),
  );
}
