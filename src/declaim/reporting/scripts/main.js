// Append the views for which the payload has data.

if (data.rows) {
  const { node, selectRows } = buildRowBrowser();
  main.append(...data.matrices.map((matrix) => renderMatrix(matrix, selectRows)), ...buildBreakdown(selectRows), node);
}
if (data.changes) main.append(buildChangeBrowser());
if (data.spans) main.append(createElement("section", { id: "spans" }, createElement("h2", {}, "Spans"), renderTrace(data.spans, false)));
