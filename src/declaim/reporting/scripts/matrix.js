// A confusion matrix whose cells select rows.

const MAX_MISCLASSIFICATIONS = 6;

function renderMatrix([field, labelCount, columns, cells], selectRows) {
  const names = columns.map((id) => texts[id]);
  const percent = (part, total) => (total ? `${Math.round((100 * part) / total)}%` : "–");
  const misclassifications = [];
  const lines = cells.map((line, labelIndex) => {
    const total = line.reduce((sum, cell) => sum + cell.length, 0);
    const predicted = cells.reduce((sum, other) => sum + other[labelIndex].length, 0);
    const boxes = line.map((positions, columnIndex) => {
      if (!positions.length) return createElement("td.none", {}, "·");
      const name = `${names[labelIndex]} → ${names[columnIndex]}`;
      if (labelIndex !== columnIndex) misclassifications.push([name, positions]);
      const box = createElement(`button.${labelIndex === columnIndex ? "hit" : "miss"}`, { title: name, onclick: () => selectRows(name, positions) }, formatNumber(positions.length));
      box.style.setProperty("--share", `${12 + 48 * Math.sqrt(positions.length / total)}%`);
      return createElement("td", {}, box);
    });
    const rates = [total, predicted].map((total) => createElement("td.muted", {}, percent(line[labelIndex].length, total)));
    return createElement("tr", {}, createElement("th", { scope: "row", title: names[labelIndex] }, names[labelIndex]), boxes, rates);
  });
  const crowded = labelCount > 8 || names.join("").length > 90;
  const head = [...names, "Recall", "Precision"].map((name) => createElement("th", { scope: "col", title: name }, createElement("span", {}, name)));
  const topMisclassifications = misclassifications.sort((a, b) => b[1].length - a[1].length).slice(0, MAX_MISCLASSIFICATIONS).map(([name, positions]) =>
    renderChip(name, positions.length, () => selectRows(name, positions)));
  const table = createElement(`table.matrix${crowded ? ".crowded" : ""}`, {}, createElement("thead", {}, createElement("tr", {}, createElement("td"), head)), createElement("tbody", {}, lines));
  return createElement("section", {},
    createElement("h2", {}, `Confusion matrix: ${texts[field]}`),
    createElement("p.muted", {}, "Labels run down and predictions across. Choose a cell to see its rows."),
    createElement("div.beside", {},
      createElement("div.scroll.tall", {}, table),
      topMisclassifications.length > 0 && createElement("div.mix-ups", {}, createElement("h3", {}, "Commonest mistakes"), createElement("div.toolbar", {}, topMisclassifications))));
}
