// The table of rows: filters, order, search and keyboard navigation.

const rows = (data.rows ?? []).map((record, position) => {
  const [inputs, labels, outputs, feedback, error, scores, confidence, seconds, tokens, spans, exactFields, exactOutputs] = record;
  const score = scores[0] ?? null;
  let outcome = score < 1 ? "wrong" : "right";
  if (score === null) outcome = "unlabelled";
  if (error) outcome = "failed";
  return { inputs, labels, outputs, feedback, error, scores, score, confidence, seconds, tokens, spans, exactFields, exactOutputs, position, outcome };
});
const metricNames = (data.metrics ?? []).map((id) => (data.metrics.length > 1 ? texts[id] : "Score"));
const hasConfidence = rows.some((row) => row.confidence !== null);
const hasDuration = rows.some((row) => row.seconds !== null);
const columnNames = ["#", "Input", "Label", "Prediction", ...metricNames, hasConfidence && "Confidence", hasDuration && "Time"].filter(Boolean);

function renderRowDetail(row) {
  return createElement("tr.detail", {}, createElement("td", { colSpan: columnNames.length },
    createElement("div.sides", {}, renderFields("Inputs", row.inputs), renderFields("Labels", row.labels), renderFields("Prediction", row.outputs)),
    row.feedback > 0 && [createElement("h3", {}, "Feedback"), createElement("p.prose", {}, texts[row.feedback])],
    renderError(row.error),
    row.spans.length > 0 && [createElement("h3", {}, "Trace"), renderTrace(row.spans, true)]));
}

function renderRow(row, editor, comparedNames) {
  const opener = createElement("button.opener", { ariaExpanded: "false", ariaLabel: `Row ${row.position}` }, String(row.position));
  const failure = row.error > 0 && !row.outputs.length && createElement("div.clamp.muted", {}, texts[row.error].slice(0, PREVIEW_CHARS));
  const line = createElement("tr.row", {},
    createElement("td", {}, opener),
    createElement("td", {}, renderPreview(row.inputs)),
    createElement("td.label", {}, editor.renderLabels(row)),
    createElement("td", {}, failure || renderPreview(row.outputs, comparedNames)),
    row.scores.map((score, index) => createElement("td", {}, renderScore(score, row.error > 0 && index === 0))),
    hasConfidence && createElement("td", {}, row.confidence?.toFixed(2)),
    hasDuration && createElement("td.muted", {}, formatDuration(row.seconds)));
  line.onclick = (event) => {
    if (event.target.closest(".editable, input")) return;
    const open = opener.ariaExpanded !== "true";
    opener.ariaExpanded = String(open);
    opener.focus({ preventScroll: true });
    if (open) line.after(renderRowDetail(row));
    else line.nextSibling.remove();
  };
  return line;
}

// Return the names of the outputs that have a label field, or null to show every output.
function getComparedNames() {
  const row = rows.find((item) => !item.error);
  const names = decodePairs(row?.outputs ?? []).map(([name]) => name).filter((name) => labelNames.includes(name));
  return names.length ? new Set(names) : null;
}

// Rows without a value come last.
const compareAscending = (a, b) => (a === null) - (b === null) || a - b;

function buildOrders() {
  const orders = new Map([["In order", (a, b) => a.position - b.position]]);
  if (hasConfidence) {
    orders.set("Lowest confidence", (a, b) => compareAscending(a.confidence, b.confidence));
    orders.set("Highest confidence", (a, b) => (b.confidence ?? -1) - (a.confidence ?? -1));
  }
  for (const [index, name] of metricNames.entries()) {
    orders.set(`Lowest ${metricNames.length > 1 ? `score: ${name}` : "score"}`, (a, b) => compareAscending(a.scores[index], b.scores[index]));
  }
  if (hasDuration) {
    orders.set("Slowest", (a, b) => b.seconds - a.seconds);
    orders.set("Most tokens", (a, b) => b.tokens - a.tokens);
  }
  return orders;
}

function buildRowFilters() {
  const [right, wrong] = data.outcomes.map(capitalize);
  const byOutcome = Map.groupBy(rows, (row) => row.outcome);
  const getRows = (outcome) => byOutcome.get(outcome) ?? [];
  const filters = [["All", rows]];
  if (metricNames.length) filters.push([right, getRows("right")], [wrong, getRows("wrong")]);
  if (metricNames.length && byOutcome.has("unlabelled")) filters.push(["No label", getRows("unlabelled")]);
  const errorTypes = [...Map.groupBy(getRows("failed"), (row) => texts[row.error].split(":")[0])];
  return [...filters, ["Failed", getRows("failed")], ...(errorTypes.length > 1 ? errorTypes : [])];
}

function searchRows(matchingRows, query) {
  const needle = query.trim().toLowerCase();
  if (!needle) return [...matchingRows];
  const matchCache = new Map();
  const hit = (id) => matchCache.get(id) ?? matchCache.set(id, texts[id].toLowerCase().includes(needle)).get(id);
  const inValues = (flat) => flat.some((id, i) => i % 2 && hit(id));
  return matchingRows.filter((row) => [row.inputs, row.labels, row.outputs].some(inValues) || hit(row.feedback) || hit(row.error));
}

function buildRowBrowser() {
  const comparedNames = getComparedNames();
  const orders = buildOrders();
  const editor = createLabelEditor({ onChange: refreshRow, onCommit: () => moveCursor(cursor + 1), onCancel: () => moveCursor(cursor) });
  const pager = createPager((row) => renderRow(row, editor, comparedNames));
  let selectedRows = rows;
  let cursor = -1; // The index in `pager.items` of the row that keys apply to.
  const search = createElement("input", { type: "search", placeholder: "Search rows", ariaLabel: "Search rows", oninput: applyFilters });
  const order = createElement("select", { ariaLabel: "Order" }, [...orders.keys()].map((name) => createElement("option", { value: name }, name)));
  order.onchange = applyFilters;
  const chips = buildRowFilters().map(([name, subset]) => renderChip(name, subset.length, (event) => selectFilter(event.currentTarget, subset)));
  const reviewedChip = renderChip("Reviewed", editor.edits.size, () => selectFilter(reviewedChip, rows.filter((row) => editor.edits.has(row.position))));
  if (labelNames.length) chips.push(reviewedChip);
  const selectionChip = createElement("button.chip", { hidden: true, title: "Show all rows", onclick: () => selectFilter(chips[0], rows) });
  const getLines = () => [...pager.body.querySelectorAll(".row")];
  const getCursorLine = () => pager.body.querySelector(".cursor");

  function selectFilter(chip, subset) {
    for (const item of [...chips, selectionChip]) item.ariaPressed = String(item === chip);
    selectionChip.hidden = chip !== selectionChip;
    selectedRows = subset;
    applyFilters();
  }
  function applyFilters() {
    pager.showPage(searchRows(selectedRows, search.value).sort(orders.get(order.value)), 0);
  }
  function selectRows(name, positions) {
    selectionChip.replaceChildren(name, createElement("span", {}, "×"));
    search.value = "";
    selectFilter(selectionChip, positions.map((position) => rows[position]));
    node.scrollIntoView();
  }
  function refreshRow(row) {
    reviewedChip.lastChild.textContent = formatNumber(editor.edits.size);
    const index = pager.items.slice(pager.start, pager.start + PAGE_SIZE).indexOf(row);
    getLines()[index]?.querySelector(".label").replaceChildren(...editor.renderLabels(row));
  }
  function moveCursor(index) {
    if (!pager.items.length) return;
    const target = Math.min(Math.max(index, 0), pager.items.length - 1);
    const start = target - (target % PAGE_SIZE);
    if (start !== pager.start) pager.showPage(pager.items, start);
    const line = getLines()[target - start];
    markCursor(line);
    line.querySelector(".opener").focus({ preventScroll: true });
    line.scrollIntoView({ block: "nearest" });
  }
  function markCursor(line) {
    getCursorLine()?.classList.remove("cursor");
    line.classList.add("cursor");
    cursor = pager.start + getLines().indexOf(line);
  }
  function handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
    const line = getCursorLine();
    const isInRow = event.target.closest(".row");
    if (event.key === "j" || (isInRow && event.key === "ArrowDown")) moveCursor(line ? cursor + 1 : pager.start);
    else if (event.key === "k" || (isInRow && event.key === "ArrowUp")) moveCursor(line ? cursor - 1 : pager.start);
    else if (!isInRow || !editor.handleKey(event.key, pager.items[cursor], line)) return;
    event.preventDefault();
  }

  pager.body.addEventListener("focusin", (event) => event.target.closest(".row") && markCursor(event.target.closest(".row")));
  document.addEventListener("keydown", handleKey);
  const node = createElement("section", { id: "rows" },
    createElement("h2", {}, "Rows"),
    createElement("div.toolbar", {}, chips, selectionChip, createElement("span.gap"), search, order),
    labelNames.length > 0 && editor.toolbar,
    createElement("div.scroll", {}, createElement("table.rows", {}, renderHead(columnNames), pager.body)),
    pager.toolbar);
  node.style.setProperty("--columns", columnNames.length);
  selectFilter(chips[0], rows);
  return { node, selectRows };
}
