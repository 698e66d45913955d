
// The table: filter, sort, and draw one page. Ranks come with the data, so no filter changes them.

const PAGE_SIZE = 100;
const FACETS = ["model", "scheme", "runtime", "hardware"];
const FILTERS = [...FACETS, "search", "min", "max"];
const DEFAULTS = { by: board.measures[0].key, sort: "rank", reverse: "", page: "1", plot: "" };
for (const name of FILTERS) DEFAULTS[name] = "";

// The size as the table shows it, so that a limit of 143 keeps a row of "143.0 MB".
function shownMegabytes(size) {
  const [digits, unit] = size.split(" ");
  return size ? Number(`${digits}e${{ B: -6, kB: -3, MB: 0, GB: 3, TB: 6 }[unit]}`) : NaN;
}

const rows = board.rows.map(([model, scheme, runtime, hardware, head, tag, status, problem, bytes, size, bits, figures, footprint, digest], index) => ({
  index, model, scheme, runtime, hardware, head, tag, status, problem, bytes, size, bits, figures, footprint, digest,
  id: `${model}::${scheme}`, megabytes: shownMegabytes(size),
  words: [`${model}::${scheme}`, runtime, hardware, head, tag, status].join(" ").toLowerCase(),
}));
// In the address a row goes by its id, which outlasts a new build of the site. Rows that share one add their digest.
const rowsById = new Map();
for (const row of rows) rowsById.set(row.id, rowsById.has(row.id) ? null : row);
const addressOf = (row) => (rowsById.get(row.id) ? row.id : `${row.id}@${row.digest}`);

const turns = document.querySelectorAll(".turn");
const opened = new Set();
let revealed = null; // the row to scroll to once it has opened
let state = { ...DEFAULTS };

// For each facet, each value's place in the alphabet: comparing those is far quicker than comparing text.
const places = {};
for (const facet of FACETS) {
  const values = [...new Set(rows.map((row) => row[facet]))].sort(new Intl.Collator("en", { numeric: true }).compare);
  places[facet] = new Map(values.map((value, place) => [value, place]));
  const options = new DocumentFragment();
  for (const value of values) options.append(new Option(visible(value), value));
  byId(facet).append(options);
}
for (const { key, name } of board.measures) byId("by").append(new Option(visible(name), key));

// For each measure, the group that each row is ranked in.
const groupsBy = new Map(board.measures.map(({ key }) => [key, new Map()]));
board.groups.forEach(([key, , , members], group) => members.forEach((index) => groupsBy.get(key).set(index, group)));

const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ");
const measureIndex = (key) => board.measures.findIndex((measure) => measure.key === key);

function matcher() {
  const words = state.search.toLowerCase().split(/\s+/).filter(Boolean);
  const facets = FACETS.filter((facet) => state[facet]);
  const [min, max] = [state.min, state.max].map(parseFloat);
  const sized = !(Number.isNaN(min) && Number.isNaN(max));
  return (row) =>
    facets.every((facet) => row[facet] === state[facet]) &&
    words.every((word) => row.words.includes(word)) &&
    (!sized || (row.bytes !== null && !(row.megabytes < min) && !(row.megabytes > max)));
}

// Each entry is a row with its group's index, or with -1 where it is not ranked.
function listing() {
  const matches = matcher();
  const byRank = state.sort === "rank";
  const ranked = new Set();
  const entries = [];
  board.groups.forEach(([key, , , members], group) => {
    if (key !== state.by) return;
    for (const index of byRank && state.reverse ? [...members].reverse() : members) {
      ranked.add(index);
      if (matches(rows[index])) entries.push({ row: rows[index], group });
    }
  });
  for (const row of rows) if (!ranked.has(row.index) && matches(row)) entries.push({ row, group: -1 });
  if (byRank) return entries;
  const place = state.sort === "size" ? (row) => row.bytes : (row) => places[state.sort].get(row[state.sort]);
  for (const entry of entries) entry.place = place(entry.row);
  const sign = state.reverse ? -1 : 1;
  return entries.sort((a, b) => (a.place === null) - (b.place === null) || sign * (a.place - b.place));
}

function shownMeasures() {
  const keys = [...board.columns, state.by].filter((key) => key !== "weight_bytes");
  return board.measures.filter(({ key }) => keys.includes(key));
}

function drawTitles(measures) {
  const title = (id, words, numeric, direction, change) => {
    const unbroken = words.split(/( )/).map((word) => (word === " " ? word : element("span", {}, word)));
    const button = element("button", { type: "button", id }, unbroken);
    button.addEventListener("click", () => {
      update({ ...change, reverse: direction && !state.reverse ? "1" : "" });
      byId(id).focus();
    });
    const cell = element("th", { scope: "col", class: numeric ? "n" : "" }, button);
    if (direction) cell.setAttribute("aria-sort", (direction > 0) === !state.reverse ? "ascending" : "descending");
    return cell;
  };
  const sorting = (sort) => title(`sort-${sort}`, sort, sort === "size", state.sort === sort ? 1 : 0, { sort });
  // A figure's title ranks by it: sorting figures across groups would compare what cannot be compared.
  const ranking = ({ key, name, higher }) => {
    const direction = state.sort === "rank" && state.by === key ? (higher ? -1 : 1) : 0;
    return title(`rank-${measureIndex(key)}`, name, true, direction, { sort: "rank", by: key });
  };
  const titles = [...["rank", "model", "scheme", "size"].map(sorting), ...measures.map(ranking)];
  titles.push(...["runtime", "hardware"].map(sorting));
  if (measures.some(({ key }) => key === state.by)) titles[0].removeAttribute("aria-sort");
  byId("titles").replaceChildren(...titles);
}

function groupLine(group) {
  const [, model, conditions] = board.groups[group] ?? [null, "Not ranked", ""];
  const words = group < 0 ? "" : [`Group ${group + 1}`, conditions].filter(Boolean).join(": ");
  const title = element("th", { colspan: byId("titles").children.length }, model, " ", element("small", {}, words));
  return element("tr", { class: "group" }, title);
}

// Rows that share their group for KL may have been scored on other items, or timed on another machine.
function mixedMeasures(shown, measures) {
  const section = ({ row, group }) => (state.sort === "rank" && group >= 0 ? group : row.model);
  const mixes = ({ key }) => {
    const first = new Map();
    return shown.some((entry) => {
      const own = groupsBy.get(key).get(entry.row.index);
      if (own !== undefined && !first.has(section(entry))) first.set(section(entry), own);
      return own !== undefined && own !== first.get(section(entry));
    });
  };
  return measures.filter(({ key }) => key !== state.by).filter(mixes).map(({ key }) => key);
}

function figureCell(title, value, below, flags, group) {
  const attributes = { class: classes({ n: true, blank: !value, ...flags }), "data-title": visible(title) };
  const mark = group !== undefined && element("small", { class: "among" }, `group ${group + 1}`);
  return element("td", attributes, value || "–", below.filter(Boolean).map((line) => element("small", {}, line)), mark);
}

function rowLine({ row, group }, measures, mixed) {
  const [, , standing, tied] = row.figures[measureIndex(state.by)] || [];
  const grouped = state.sort === "rank";
  const rank = group < 0 ? ["–"] : [element("b", {}, standing), tied && element("i", {}, " tie")];
  if (group >= 0 && !grouped) rank.push(element("small", {}, `group ${group + 1}`));
  const label = visible([row.scheme, "of", row.model, row.tag].join(" ").trim());
  const button = element("button", { type: "button", class: "open", "aria-expanded": false, "aria-label": label }, row.scheme);
  const why = standing ?? row.problem ?? "not measured";
  // On a narrow screen, what the group's title or every row says is left out.
  const name = (facet, implied) =>
    element("td", { class: classes({ name: true, [facet]: true, implied, short: row[facet].length < 20 }) }, row[facet]);
  const line = element(
    "tr",
    { class: "row", id: `row-${row.index}` },
    element("td", { class: "rank" }, rank),
    name("model", grouped && board.groups[group]?.[1] === row.model),
    element(
      "th",
      { scope: "row", class: "name scheme" },
      button,
      row.tag && element("span", { class: "tag" }, row.tag),
      row.status !== "passed" && element("span", { class: `tag ${row.status}` }, row.status),
      row.head && element("small", {}, `head: ${row.head}`),
      group < 0 && element("small", { class: "why" }, why.length > 160 ? `${why.slice(0, 160)}…` : why),
    ),
    figureCell("size", row.size, [row.bits && `${row.bits} bits`, ...row.footprint], { size: true, ranked: state.by === "weight_bytes" }),
    measures.map(({ key, name: title }) => {
      const [value, interval] = row.figures[measureIndex(key)] || [];
      const among = mixed.includes(key) ? groupsBy.get(key).get(row.index) : undefined;
      return figureCell(title, value, [interval], { ranked: key === state.by }, among);
    }),
    ["runtime", "hardware"].map((facet) => name(facet, places[facet].size === 1)),
  );
  line.addEventListener("click", (event) => {
    // Dragging over a figure to copy it is not a request to open the row.
    if (event.target === button || !line.contains(getSelection().anchorNode) || getSelection().isCollapsed) {
      setOpen(line, row.index, !opened.has(row.index));
      remember();
    }
  });
  return line;
}

async function setOpen(line, index, open) {
  opened[open ? "add" : "delete"](index);
  line.classList.toggle("opened", open);
  line.querySelector(".open").setAttribute("aria-expanded", open);
  if (!open) return line.nextElementSibling.remove();
  const cell = element("td", { colspan: line.children.length }, "Loading…");
  line.after(element("tr", { class: "more" }, cell));
  cell.replaceChildren(await details(index));
  // Until its details are there, the page may be too short to scroll so far.
  if (index !== revealed) return;
  revealed = null;
  line.scrollIntoView();
}

function draw() {
  const entries = listing();
  const measures = shownMeasures();
  const last = Math.max(Math.ceil(entries.length / PAGE_SIZE), 1);
  const page = Math.min(Math.max(parseInt(state.page, 10) || 1, 1), last);
  const start = (page - 1) * PAGE_SIZE;
  const shown = entries.slice(start, start + PAGE_SIZE);
  state.page = String(page);

  drawTitles(measures);
  const mixed = mixedMeasures(shown, measures);
  const body = byId("rows");
  body.replaceChildren();
  shown.forEach((entry, position) => {
    if (state.sort === "rank" && entry.group !== shown[position - 1]?.group) body.append(groupLine(entry.group));
    const line = body.appendChild(rowLine(entry, measures, mixed));
    if (opened.has(entry.row.index)) setOpen(line, entry.row.index, true);
  });
  if (!shown.length) {
    const message = element("td", { colspan: byId("titles").children.length }, "No row matches these filters.");
    body.append(element("tr", { class: "empty" }, message));
  }

  const filters = FILTERS.filter((name) => state[name]);
  const total = `${whole(entries.length)}${filters.length ? ` of ${whole(rows.length)}` : ""} row${rows.length === 1 ? "" : "s"}`;
  const { name, higher } = board.measures[measureIndex(state.by)];
  const folded = filters.filter((filter) => filter !== "search").length;
  byId("count").textContent = last > 1 ? `${total}, showing ${whole(start + 1)} to ${whole(start + shown.length)}` : total;
  byId("hint").textContent = visible(
    `Ranked by ${name} within each group; ${higher ? "higher" : "lower"} is better. Ranges are 95% intervals.`,
  );
  byId("active").textContent = folded ? ` (${folded} set)` : "";
  byId("saved").textContent = filters.length ? `Download ${entries.length === 1 ? "this row" : "these rows"}` : "Download all";
  byId("downloads").hidden = !entries.length;
  byId("clear").hidden = !filters.length;
  byId("pages").hidden = byId("turns").hidden = last === 1;
  byId("last").textContent = whole(last);
  // Not `disabled`: a disabled button would drop the keyboard's focus.
  for (const button of turns) button.setAttribute("aria-disabled", page === (button.value > 0 ? last : 1));
  byId("reverse").setAttribute("aria-pressed", Boolean(state.reverse));
  for (const id of ["by", "sort", "page", ...FILTERS]) if (byId(id).value !== state[id]) byId(id).value = state[id];
  drawToWidth(entries);
}

function drawToWidth(entries) {
  byId("frame").classList.toggle("wide", byId("table").offsetWidth > byId("frame").offsetWidth + 1);
  // Size against size says nothing, so a board that is ranked by size plots its first measure.
  const key = state.by === "weight_bytes" ? board.measures[0].key : state.by;
  const groups = new Map();
  for (const { row } of key === "weight_bytes" ? [] : entries) {
    const group = groupsBy.get(key).get(row.index);
    if (group === undefined || !(row.bytes > 0)) continue;
    if (!groups.has(group)) groups.set(group, []);
    groups.get(group).push(row);
  }
  byId("chart").hidden = !groups.size;
  if (!groups.size) return;
  const numbers = [...groups.keys()].sort((a, b) => a - b);
  const chosen = groups.has(state.plot - 1) ? state.plot - 1 : numbers[0];
  const option = (group) => element("option", { value: group + 1 }, `${board.groups[group][1]}, group ${group + 1}`);
  byId("plot").replaceChildren(...numbers.map(option));
  byId("plot").value = chosen + 1;
  drawPlot(groups.get(chosen), measureIndex(key), (row) => {
    opened.add(row.index);
    reveal(row);
    remember();
  });
}

// Turns to the page that lists the row, and scrolls to it.
function reveal(row) {
  const position = listing().findIndex((entry) => entry.row === row);
  if (position >= 0) state.page = String(Math.floor(position / PAGE_SIZE) + 1);
  revealed = position >= 0 ? row.index : null;
  draw();
}

function update(change) {
  state = { ...state, page: "1", ...change };
  draw();
  remember();
}

// The view is kept in the address, so that it can be bookmarked and sent. That includes the open rows that it shows.
function remember() {
  const changed = Object.entries(state).filter(([name, value]) => value !== DEFAULTS[name]);
  for (const index of opened) if (byId(`row-${index}`)) changed.push(["open", addressOf(rows[index])]);
  history.replaceState(null, "", changed.length ? `#${new URLSearchParams(changed)}` : location.href.split("#")[0]);
}

function restore() {
  const asked = new URLSearchParams(location.hash.slice(1));
  for (const name of Object.keys(DEFAULTS)) {
    const value = asked.get(name) ?? DEFAULTS[name];
    const { options, type } = byId(name);
    const offered = options && name !== "plot" ? [...options].some((option) => option.value === value) : true;
    state[name] = offered && (type !== "number" || Number.isFinite(Number(value))) ? value : DEFAULTS[name];
  }
  const find = (address) => rows.find((row) => address === row.id || address === `${row.id}@${row.digest}`);
  const open = asked.getAll("open").map(find).filter(Boolean);
  opened.clear();
  for (const row of open) opened.add(row.index);
  if (open.length) reveal(open.at(-1));
  else draw();
}

function turnTo(page) {
  const before = state.page;
  update({ page: String(page) });
  if (state.page === before) return;
  byId("table").focus({ preventScroll: true });
  byId("count").scrollIntoView();
}

byId("controls").addEventListener("input", ({ target }) => update({ [target.id]: target.value }));
byId("controls").addEventListener("submit", (event) => event.preventDefault());
byId("reverse").addEventListener("click", () => update({ reverse: state.reverse ? "" : "1" }));
byId("clear").addEventListener("click", () => {
  update(Object.fromEntries(FILTERS.map((name) => [name, ""])));
  byId("table").focus({ preventScroll: true });
});
for (const button of turns) {
  // The buttons above the table stay in view, so they keep the focus.
  const turn = byId("pages").contains(button) ? turnTo : (page) => update({ page: String(page) });
  button.addEventListener("click", () => turn(Number(state.page) + Number(button.value)));
}
byId("page").addEventListener("change", ({ target }) => turnTo(target.value));
byId("skip").addEventListener("click", (event) => {
  event.preventDefault();
  byId("table").focus();
});
byId("rows").addEventListener("keydown", (event) => {
  const line = event.target.closest("#rows > tr");
  if (event.key !== "Escape" || !line) return;
  const button = (line.matches(".more") ? line.previousElementSibling : line).querySelector('[aria-expanded="true"]');
  button?.focus();
  button?.click();
});
byId("plot").addEventListener("input", ({ target }) => update({ plot: target.value, page: state.page }));
byId("chart").addEventListener("toggle", () => drawToWidth(listing()));
byId("downloads").addEventListener("click", (event) => {
  if (!event.target.matches("a") || !FILTERS.some((name) => state[name])) return; // the site's files hold all rows
  event.preventDefault();
  download(event.target.id, listing(), measureIndex(state.by));
});
addEventListener("resize", () => drawToWidth(listing()));
addEventListener("hashchange", restore);
byId("filters").open = matchMedia("(min-width: 861px)").matches;
restore();
