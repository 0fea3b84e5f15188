// The tree of spans, with each prompt and reply.

function renderMessages(flat, kind) {
  return decodePairs(flat).map(([role, text]) => createElement(`div.turn.${kind}`, {}, createElement("span", {}, role), createElement("pre", {}, text)));
}

function renderStep([name, seconds, error, sent, answer, prefix]) {
  const prefixParts = data.prefixes[prefix] ?? [];
  const label = `Instructions and demos (${formatCount(prefixParts.length / 2, "part")})`;
  return createElement("div.step", {},
    createElement("div.heading", {}, createElement("b", {}, texts[name]), createElement("span.muted", {}, formatDuration(seconds))),
    prefixParts.length > 0 && renderCollapsible("details.prefix", label, () => renderMessages(prefixParts, "sent"), false),
    renderMessages(sent, "sent"), renderMessages(answer, "answer"), renderError(error));
}

// `inRow` omits the values of a single root span, which the row already shows.
function renderTrace(spans, inRow) {
  const children = Map.groupBy(spans.keys(), (position) => spans[position][0]);
  const roots = children.get(-1) ?? [];
  function renderSpan(position) {
    const [parent, credit, name, seconds, tokens, inputs, outputs, error, steps] = spans[position];
    const isOnlyRoot = parent < 0 && roots.length === 1;
    const isRedundant = isOnlyRoot && inRow;
    const summary = [
      createElement("b", {}, texts[name]),
      createElement("span.muted", {}, `${formatDuration(seconds)} · ${formatCount(tokens, "token")}`),
      error > 0 && createElement("span.badge.failed", {}, "failed"),
      credit !== null && createElement(`span.badge.${credit < 1 ? "wrong" : "right"}`, {}, `credit ${+credit.toFixed(3)}`),
      !isRedundant && createElement("span.hint", {}, (decodePairs(inputs)[0]?.[1] ?? "").slice(0, PREVIEW_CHARS)),
    ];
    return renderCollapsible("details.span", summary, () => [
      !isRedundant && createElement("div.sides", {}, renderFields("Inputs", inputs), renderFields("Outputs", outputs)),
      renderPagedList(steps, renderStep),
      renderPagedList(children.get(position) ?? [], renderSpan),
      !isRedundant && renderError(error),
    ], isOnlyRoot || spans.length <= 4);
  }
  return renderPagedList(roots, renderSpan);
}
