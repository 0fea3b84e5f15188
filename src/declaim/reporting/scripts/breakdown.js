// Mean scores for each value of a column that the user chooses.

const MAX_DEFAULT_GROUPS = 12;
const MAX_NUMERIC_GROUPS = 20;
const QUANTILE_COUNT = 5;

// Return the text of each row's value, by the text index of the column's name. An absent value is a hole.
function collectColumns() {
  const columns = new Map();
  for (const row of rows) {
    for (const flat of [row.inputs, row.labels]) {
      for (let i = 0; i < flat.length; i += 2) {
        if (!columns.has(flat[i])) columns.set(flat[i], []);
        columns.get(flat[i])[row.position] = texts[flat[i + 1]];
      }
    }
  }
  return columns;
}

// Return [name, rows] for each value, largest group first. A column of many numbers is grouped by quantile.
function groupRows(values) {
  const getName = (row) => values[row.position] || "(empty)";
  const groups = Map.groupBy(rows, getName);
  const numbers = values.filter(Boolean).map(Number);
  if (groups.size <= MAX_NUMERIC_GROUPS || !numbers.every(Number.isFinite)) return [...groups].sort((a, b) => b[1].length - a[1].length);
  numbers.sort((a, b) => a - b);
  const upperBounds = Array.from({ length: QUANTILE_COUNT }, (_, i) => numbers[Math.ceil(((i + 1) * numbers.length) / QUANTILE_COUNT) - 1]);
  const getQuantile = (row) => (values[row.position] ? upperBounds.findIndex((bound) => Number(values[row.position]) <= bound) : QUANTILE_COUNT);
  return [...Map.groupBy(rows, getQuantile)].sort((a, b) => a[0] - b[0]).map(([index, members]) => {
    const lowerBound = numbers.find((number) => index === 0 || number > upperBounds[index - 1]);
    return [index < QUANTILE_COUNT ? `${lowerBound} to ${upperBounds[index]}` : "(empty)", members];
  });
}

function renderMean(values) {
  const present = values.filter((value) => value !== null);
  if (!present.length) return createElement("td.muted", {}, "–");
  const mean = present.reduce((sum, value) => sum + value, 0) / present.length;
  return createElement("td", {}, createElement("meter", { value: mean, ariaHidden: "true" }), (100 * mean).toFixed(1));
}

// Return the section in a list, which is empty if the rows have no figure to average.
function buildBreakdown(selectRows) {
  const columns = collectColumns();
  if (!columns.size || !(metricNames.length || hasConfidence)) return [];
  const nameIndices = [...columns.keys()];
  const select = createElement("select", { ariaLabel: "Group by", onchange: showGroups }, createElement("option", {}, "Choose a column"), nameIndices.map((id) => createElement("option", {}, texts[id])));
  const pager = createPager(([name, members]) => {
    const onclick = () => selectRows(`${select.value}: ${name.slice(0, 40)}`, members.map((row) => row.position));
    return createElement("tr", {},
      createElement("td", {}, createElement("button.link", { onclick }, name.slice(0, PREVIEW_CHARS))),
      createElement("td", {}, formatNumber(members.length)),
      metricNames.map((_, index) => renderMean(members.map((row) => row.scores[index]))),
      hasConfidence && renderMean(members.map((row) => row.confidence)));
  });
  const head = renderHead(["Value", "Rows", ...metricNames, ...(hasConfidence ? ["Confidence (%)"] : [])]);
  const table = createElement("div.scroll.tall", {}, createElement("table.plain", {}, head, pager.body));
  function showGroups() {
    const values = columns.get(nameIndices[select.selectedIndex - 1]);
    pager.showPage(values ? groupRows(values) : [], 0);
    table.hidden = !values;
    pager.toolbar.hidden = pager.items.length <= PAGE_SIZE;
  }
  // The confusion matrix already covers the label.
  select.selectedIndex = 1 + nameIndices.findIndex((id) => {
    const valueCount = new Set(columns.get(id)).size;
    return !labelNames.includes(texts[id]) && valueCount > 1 && valueCount <= Math.min(MAX_DEFAULT_GROUPS, rows.length / 2);
  });
  showGroups();
  return [createElement("section", { id: "breakdown" }, createElement("h2", {}, "Scores by ", select), table, pager.toolbar)];
}
