// The changed rows of a comparison, with both results side by side.

function renderChange({ position, inputs, labels, before, after }) {
  const renderValues = (flat) => decodePairs(flat).map(([name, value]) =>
    createElement("div.prose.value", {}, flat.length > 2 && createElement("span.muted", {}, `${name} `), value));
  const renderResult = ({ outputs, error, score }) => createElement("td", {},
    createElement("div.result", {}, renderScore(score, error > 0), createElement("div", {}, renderValues(outputs), error > 0 && createElement("div.clamp.muted", {}, texts[error]))));
  return createElement("tr", {},
    createElement("td.muted", {}, String(position)),
    createElement("td", {}, renderValues(inputs)),
    createElement("td", {}, renderValues(labels)),
    renderResult(before),
    renderResult(after));
}

function buildChangeBrowser() {
  const changes = data.changes.map(([position, inputs, labels, ...sides]) => {
    const [before, after] = sides.map(([outputs, error, score]) => ({ outputs, error, score }));
    return { position, inputs, labels, before, after, difference: after.score - before.score };
  }).sort((a, b) => a.difference - b.difference);
  const filters = [
    ["All", changes],
    ["Regressed", changes.filter((change) => change.difference < 0)],
    ["Improved", changes.filter((change) => change.difference > 0)],
    ["Same score", changes.filter((change) => change.difference === 0)],
  ];
  const pager = createPager(renderChange);
  const chips = filters.map(([name, subset], index) => renderChip(name, subset.length, () => selectFilter(index)));
  function selectFilter(selectedIndex) {
    for (const [index, chip] of chips.entries()) chip.ariaPressed = String(index === selectedIndex);
    pager.showPage(filters[selectedIndex][1], 0);
  }
  selectFilter(0);
  return createElement("section", { id: "changes" },
    createElement("h2", {}, "Changed rows"),
    createElement("div.toolbar", {}, chips),
    createElement("div.scroll", {}, createElement("table.rows.changes", {}, renderHead(["#", "Input", "Label", "Before", "After"]), pager.body)),
    pager.toolbar);
}
