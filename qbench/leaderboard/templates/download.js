
// Saves the rows that a filter leaves, in the order of the table. Each entry is a row and its group's index.

async function csvOf(entries) {
  const lines = await Promise.all(entries.map(({ row }) => stored("lines", row.index)));
  return [board.csv, ...lines].join("\n");
}

// As leaderboard.json, with only these rows' plans.
async function jsonOf(entries) {
  const records = await Promise.all(entries.map(({ row }) => stored("rows", row.index)));
  const used = [...new Set(records.map(({ plan }) => plan))].filter((plan) => plan !== null);
  const fields = ["name", "tensors", "shape", "stored_as", "fell_back_from", "nbytes", "reason"];
  const named = (line) => Object.fromEntries(fields.map((field, at) => [field, line[at]]));
  const file = {
    ...board.format,
    measures: board.measures.map(({ key, name, higher }) => ({ key, name, higher_is_better: higher })),
    groups: board.groups.map(([measure, model, conditions], at) => ({ group: at + 1, measure, model, conditions })),
    runs: board.runs,
    plans: await Promise.all(used.map(async (plan) => (await stored("plans", plan)).map(named))),
    rows: records.map((record) => ({ ...record, plan: record.plan === null ? null : used.indexOf(record.plan) })),
  };
  return JSON.stringify(file, null, 1);
}

function markdownOf(entries, measure) {
  const escape = (words) => visible(words).replace(/[\\`*[\]|~$#@<>&:]|(?<![a-z0-9])_|_(?![a-z0-9])|(?<=www)\./gi, "\\$&");
  const line = (fields) => `| ${fields.map(escape).join(" | ")} |`;
  const lines = entries.map(({ row, group }) => {
    const [value = "", interval, standing, tied] = row.figures[measure] || [];
    const remarks = [row.tag, row.status !== "passed" && row.status].filter(Boolean).join(", ");
    const noted = (words, note) => (note ? `${words} (${note})` : words);
    const place = group < 0 ? ["not ranked", ""] : [noted(standing, tied && "tie"), group + 1];
    return line([...place, row.model, noted(row.scheme, remarks), row.size, noted(value, interval), row.runtime, row.hardware]);
  });
  const groups = [...new Set(entries.map(({ group }) => group))].filter((group) => group >= 0);
  const conditions = groups.map((group) => `- Group ${group + 1}: ${escape(board.groups[group].slice(1, 3).filter(Boolean).join("; "))}`);
  const titles = ["rank", "group", "model", "scheme", "size", board.measures[measure].name, "runtime", "hardware"];
  return [line(titles), "|--:|--:|---|---|--:|--:|---|---|", ...lines, "", ...conditions].join("\n");
}

async function download(ending, entries, measure) {
  const content = await { csv: csvOf, json: jsonOf, md: markdownOf }[ending](entries, measure);
  const href = URL.createObjectURL(new Blob([content, "\n"]));
  element("a", { href, download: `leaderboard-filtered.${ending}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
