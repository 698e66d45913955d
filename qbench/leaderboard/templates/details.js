"use strict";
// What a row opens to. Text from results only ever enters the page as a text node or an attribute's value.

const byId = (id) => document.getElementById(id);
const board = JSON.parse(byId("board").textContent);

// Controls and direction overrides could hide or rearrange the text around them.
const visible = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);

const element = (tag, ...rest) => filled(document.createElement(tag), ...rest);

function filled(node, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child instanceof Node ? child : visible(child));
  return node;
}

const blocks = new Map();

async function unpack(block) {
  if (typeof block !== "string") return block;
  const bytes = Uint8Array.from(atob(block), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

async function stored(kind, index) {
  if (document.readyState === "loading") {
    await new Promise((resolve) => document.addEventListener("DOMContentLoaded", resolve));
  }
  const id = `${kind}-${Math.floor(index / board.block)}`;
  if (!blocks.has(id)) blocks.set(id, unpack(JSON.parse(byId(id).textContent)));
  return (await blocks.get(id))[index % board.block];
}

const whole = new Intl.NumberFormat("en").format;
const number = (value) => (Number.isInteger(value) ? whole(value) : String(Number(value.toPrecision(5))));

function facts(prefix, value) {
  const isTable = (part) => part !== null && typeof part === "object" && !Array.isArray(part);
  if (value === null || value === undefined) return [];
  if (isTable(value)) return Object.entries(value).flatMap(([key, part]) => facts(`${prefix} ${key}`.trim(), part));
  const words = (part) => (typeof part === "object" ? JSON.stringify(part) : String(part));
  return [[prefix, Array.isArray(value) ? value.map(words).join(", ") : words(value)]];
}

function section(title, pairs) {
  const terms = pairs.flatMap(([term, words]) => [element("dt", {}, term), element("dd", {}, words)]);
  return pairs.length ? [element("h3", {}, title), element("dl", {}, terms)] : [];
}

function describeMetric({ value, low, high, reason }) {
  if (value === null) return `missing: ${reason ?? "no reason was stored"}`;
  if (low !== null && high !== null && low !== high) return `${number(value)} (${number(low)} to ${number(high)})`;
  return reason ? `${number(value)} (${reason})` : number(value);
}

function describeRanks(ranks) {
  return board.measures
    .filter(({ key }) => Object.hasOwn(ranks, key))
    .map(({ key, name }) => {
      const { rank, group, tied, reason } = ranks[key];
      if (!rank) return [name, `not ranked: ${reason}`];
      return [name, `${rank} of ${whole(board.groups[group - 1][3].length)}${tied ? ", tied," : ""} in group ${group}`];
    });
}

function reproduction({ command, command_note: note }) {
  const title = element("h3", {}, "Reproduce");
  if (!command) return [title, element("p", { class: "quiet" }, note)];
  const block = element("pre", {});
  block.textContent = command;
  const copy = element("button", { type: "button", class: "copy", "aria-live": "polite" }, "Copy");
  copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(`${command}\n`);
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(block); // a page served over plain HTTP has no clipboard
      copy.textContent = "Selected";
    }
  });
  return [element("div", { class: "lead" }, element("div", {}, title, element("p", { class: "quiet" }, note)), copy), block];
}

function planTable(plan) {
  const title = element("h3", {}, "Plan");
  if (!plan) return [title, element("p", { class: "quiet" }, "The results hold no plan for this row.")];
  const line = (tag, fields) =>
    element("tr", {}, fields.map((field, index) => element(tag, index === 2 || index === 4 ? { class: "n" } : {}, field)));
  const lines = plan.map(([name, tensors, shape, format, requested, bytes, reason]) => {
    const storedAs = requested ? `${format} (fell back from ${requested})` : format;
    return line("td", [name, storedAs, whole(tensors), shape.join(" × "), whole(bytes), reason]);
  });
  const head = element("thead", {}, line("th", ["parameters", "stored as", "tensors", "shape", "bytes", "reason"]));
  const table = element("table", {}, head, element("tbody", {}, lines));
  return [title, element("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": "Plan" }, table)];
}

async function details(index) {
  const row = await stored("rows", index);
  const plan = row.plan === null ? null : await stored("plans", row.plan);
  const { environment, ...run } = board.runs[row.run - 1];
  const { id, status, reason, dtype, kernels } = row;
  const left = [
    ...section("Provenance", facts("", { cell: id, status, reason, ...run, dtype, kernel: kernels })),
    ...section("Protocol", facts("", row.protocol)),
    ...section("Environment", facts("", environment)),
  ];
  const right = [
    ...section("Ranks", describeRanks(row.ranks)),
    ...section("All figures", Object.entries(row.metrics).map(([name, metric]) => [name, describeMetric(metric)])),
  ];
  return element(
    "div",
    { class: "panel" },
    row.notices.map((notice) => element("p", { class: "caution" }, notice)),
    reproduction(row),
    planTable(plan),
    element("div", { class: "halves" }, element("div", {}, left), element("div", {}, right)),
  );
}
