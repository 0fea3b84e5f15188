// Correct labels, keep the edits in localStorage, and download the labelled rows or the corrected table.
// Values are held as JSON text, so that long integers and control characters are downloaded exactly.

const MAX_CHOICES = 200;
const MAX_CHOICE_KEYS = 9;
const toJsonText = (exactValue) => (typeof exactValue === "number" ? JSON.stringify(texts[exactValue]) : exactValue);
const formatJsonText = (json) => (json.startsWith('"') ? JSON.parse(json) : json);
const labelKeys = (data.labelNames ?? []).map(toJsonText);
const labelNames = labelKeys.map(formatJsonText);
// The declared labels of each field. A field without them accepts any value.
const validLabels = (data.validLabels ?? []).map((labels) => labels.map(toJsonText));
// The rule of `format_csv_cell`: text that a spreadsheet would evaluate, unless it is a number.
const FORMULA_PATTERN = /^(?:[\t\r]|[\s\x00-\x1f\x85\u200b]*[=+\-@＝＋－＠])/;
const NUMBER_PATTERN = /^(?:-|[+-]?[$€£¥₹]?(?:\d[\d.,]*|\.\d+)(?:[eE][+-]?\d+)?(?: ?[%$€£¥₹])?)$/;

function decodeExactFields(row) {
  const fields = new Map();
  for (let i = 0; i < row.exactFields.length; i += 2) fields.set(toJsonText(row.exactFields[i]), toJsonText(row.exactFields[i + 1]));
  return fields;
}

// Return the declared labels of a field, or else its distinct labels and predictions, or none if it is free text.
function collectChoices(fieldIndex) {
  if (validLabels[fieldIndex].length) return [...validLabels[fieldIndex]];
  const choices = new Set();
  for (const row of rows) {
    choices.add(decodeExactFields(row).get(labelKeys[fieldIndex])).add(toJsonText(row.exactOutputs[fieldIndex]));
    if (choices.size > MAX_CHOICES) return [];
  }
  return [...choices].filter((json) => json && json !== '""').sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
}

// Return the declared label that equals `text` or, ignoring case, the only one that equals it or contains it.
function completeLabel(text, fieldIndex) {
  const query = text.toLowerCase();
  const conditions = [(name) => name === text, (name) => name.toLowerCase() === query, (name) => name.toLowerCase().includes(query)];
  const matches = conditions.map((condition) => validLabels[fieldIndex].filter((json) => condition(formatJsonText(json))));
  return matches.find((labels) => labels.length === 1)?.[0];
}

// Each row has its own entry, so an edit takes constant time, and two tabs do not overwrite each other's rows.
function createEditStore(onError) {
  const prefix = `declaim:${data.storageKey}:`;
  const edits = new Map(); // Row position to a Map from label key to value.
  function loadEntry(key) {
    if (!key?.startsWith(prefix)) return undefined;
    const position = Number(key.slice(prefix.length));
    const entry = localStorage.getItem(key);
    if (entry) edits.set(position, new Map(JSON.parse(entry)));
    else edits.delete(position);
    return position;
  }
  function saveEntry(position, values) {
    if (values) edits.set(position, values);
    else edits.delete(position);
    try {
      if (values) localStorage.setItem(prefix + position, JSON.stringify([...values]));
      else localStorage.removeItem(prefix + position);
    } catch {
      onError();
    }
  }
  try {
    Object.keys(localStorage).forEach(loadEntry);
  } catch {
    onError();
  }
  return { edits, loadEntry, saveEntry };
}

function downloadFile(name, type, parts) {
  createElement("a", { href: URL.createObjectURL(new Blob(parts, { type })), download: name }).click();
}

function formatCsvCell(json) {
  const text = json && json !== "null" ? formatJsonText(json) : "";
  const prefix = FORMULA_PATTERN.test(text) && !NUMBER_PATTERN.test(text) ? "'" : "";
  return `"${prefix}${text.replaceAll('"', '""')}"`;
}

// Every row, with its label if it has one and otherwise its prediction.
function downloadTable(edits) {
  const inputKeys = new Set(rows.flatMap((row) => [...decodeExactFields(row).keys()])).difference(new Set(labelKeys));
  let reviewedName = "reviewed";
  while (inputKeys.has(`"${reviewedName}"`) || labelNames.includes(reviewedName)) reviewedName += "_";
  const records = [[...inputKeys, ...labelKeys, `"${reviewedName}"`]];
  for (const row of rows) {
    const fields = new Map([...decodeExactFields(row), ...(edits.get(row.position) ?? [])]);
    const labels = labelKeys.map((key, index) => fields.get(key) ?? toJsonText(row.exactOutputs[index]));
    records.push([...inputKeys.values().map((key) => fields.get(key)), ...labels, String(edits.has(row.position))]);
  }
  const lines = records.map((record) => `${record.map(formatCsvCell).join(",")}\r\n`);
  downloadFile("corrected.csv", "text/csv", ["\ufeff", ...lines]); // Excel needs the byte order mark to read UTF-8.
}

function downloadLabels(edits) {
  const lines = [];
  for (const row of rows) {
    const fields = new Map([...decodeExactFields(row), ...(edits.get(row.position) ?? [])]);
    // A prediction that nobody reviewed is not a label.
    if (labelKeys.some((key) => fields.has(key))) lines.push(`{${[...fields].map(([key, value]) => `${key}: ${value}`).join(", ")}}\n`);
  }
  downloadFile("labels.jsonl", "application/jsonl", lines);
}

function createLabelEditor({ onChange, onCommit, onCancel }) {
  const warning = createElement("b.failed", { hidden: true, role: "alert" }, "This browser cannot store edits. Download them before you close the page.");
  const { edits, loadEntry, saveEntry } = createEditStore(() => (warning.hidden = false));
  const choices = labelKeys.map((_, index) => collectChoices(index));
  const fieldSelect = createElement("select", { ariaLabel: "Label field", hidden: labelNames.length < 2, onchange: renderChoices }, labelNames.map((name) => createElement("option", {}, name)));
  const legend = createElement("span.keys");
  const suggestions = createElement("datalist", { id: "choices" });
  const download = createElement("button.primary", { onclick: () => downloadLabels(edits) }, "Download labels");
  const tableDownload = createElement("button", { onclick: () => downloadTable(edits) }, "Download all rows");
  const hasOriginalLabels = rows.some((row) => row.labels.length);
  const renderKey = (key, action) => createElement("span", {}, createElement("kbd", {}, key), action);
  const getLabel = (row, key) => edits.get(row.position)?.get(key) ?? decodeExactFields(row).get(key);

  function renderChoices() {
    const names = (choices[fieldSelect.selectedIndex] ?? []).map(formatJsonText);
    legend.replaceChildren(...names.slice(0, MAX_CHOICE_KEYS).map((name, index) => renderKey(String(index + 1), name.slice(0, 30))));
    suggestions.replaceChildren(...names.map((value) => createElement("option", { value })));
    download.disabled = !hasOriginalLabels && edits.size === 0;
  }
  function addChoices(values) {
    for (const [key, json] of values ?? []) {
      const known = choices[labelKeys.indexOf(key)];
      if (known?.length && known.length < MAX_CHOICES && !known.includes(json)) known.push(json);
    }
  }
  function setLabels(row, values) {
    saveEntry(row.position, values && new Map([...(edits.get(row.position) ?? []), ...values]));
    addChoices(values);
    renderChoices();
    onChange(row);
  }
  function renderLabels(row) {
    const original = decodeExactFields(row);
    return labelKeys.map((key, index) => {
      const edited = edits.get(row.position)?.get(key);
      const text = formatJsonText(edited ?? original.get(key) ?? '""').slice(0, PREVIEW_CHARS);
      const node = createElement(`div.clamp.editable${edited ? ".edited" : ""}`, { title: `Edit ${labelNames[index]}` },
        labelKeys.length > 1 && createElement("span.muted", {}, `${labelNames[index]} `),
        edited && original.has(key) && edited !== original.get(key) && createElement("del.muted", {}, formatJsonText(original.get(key)).slice(0, 40)),
        text || createElement("span.muted", {}, "–"));
      node.onclick = () => openInput(row, index, node);
      return node;
    });
  }
  // Typed text stays a string, unless the field holds other JSON values and the text is one.
  function parseInput(text, fieldIndex, current) {
    const known = choices[fieldIndex].find((json) => formatJsonText(json) === text);
    if (known) return known;
    if (current.startsWith('"')) return JSON.stringify(text);
    try {
      JSON.parse(text);
      return text;
    } catch {
      return JSON.stringify(text);
    }
  }
  function openInput(row, fieldIndex, node) {
    fieldSelect.selectedIndex = fieldIndex;
    renderChoices();
    const key = labelKeys[fieldIndex];
    const current = getLabel(row, key) ?? toJsonText(row.exactOutputs[fieldIndex]) ?? '""';
    const initialText = formatJsonText(current);
    // An <input> removes line breaks.
    const input = createElement(initialText.includes("\n") ? "textarea" : "input", { value: initialText, ariaLabel: `Label ${labelNames[fieldIndex]}` });
    input.setAttribute("list", suggestions.id);
    const displayedText = input.value;
    function closeInput(shouldSave) {
      input.onblur = null;
      const text = input.value.trim();
      const label = shouldSave && text && readInput();
      if (label) setLabels(row, [[key, label]]);
      else onChange(row);
    }
    function readInput() {
      const text = input.value.trim();
      if (validLabels[fieldIndex].length) return completeLabel(text, fieldIndex);
      return input.value === displayedText ? current : parseInput(text, fieldIndex, current);
    }
    input.oninput = () => input.setCustomValidity("");
    input.onblur = () => closeInput(input.value !== displayedText);
    input.onkeydown = (event) => {
      event.stopPropagation();
      const isCommit = event.key === "Enter" && !event.shiftKey && !event.isComposing;
      if (!isCommit && event.key !== "Escape") return;
      event.preventDefault();
      if (isCommit && input.value.trim() && !readInput()) {
        input.setCustomValidity(`Choose one of the labels of ${labelNames[fieldIndex]}.`);
        input.reportValidity();
        return;
      }
      closeInput(isCommit);
      if (isCommit) onCommit();
      else onCancel();
    };
    node.replaceWith(input);
    input.focus();
    input.select();
  }
  // Return whether `key` is a shortcut.
  function handleKey(key, row, line) {
    if (!labelKeys.length) return false;
    const fieldIndex = fieldSelect.selectedIndex;
    const choice = /^[1-9]$/.test(key) && choices[fieldIndex][key - 1];
    const predictions = labelKeys.map((labelKey, index) => [labelKey, toJsonText(row.exactOutputs[index])]).filter(([, json]) => json !== null);
    if (choice || (key === "a" && predictions.length)) {
      setLabels(row, choice ? [[labelKeys[fieldIndex], choice]] : predictions);
      onCommit();
    } else if (key === "e") {
      openInput(row, fieldIndex, line.querySelectorAll(".editable")[fieldIndex]);
    } else if (key === "u") {
      setLabels(row, null);
    } else if (key === "f") {
      fieldSelect.selectedIndex = (fieldIndex + 1) % labelKeys.length;
      renderChoices();
    } else {
      return false;
    }
    return true;
  }

  addEventListener("storage", (event) => {
    const position = loadEntry(event.key);
    if (position === undefined) return;
    renderChoices();
    onChange(rows[position]);
  });
  edits.forEach(addChoices);
  renderChoices();
  const shortcuts = [["j k", "move"], ["a", "accept prediction"], ["e", "edit"], ["u", "undo"], ...(labelKeys.length > 1 ? [["f", "next field"]] : [])];
  const help = createElement("span.keys.muted", {}, shortcuts.map(([key, action]) => renderKey(key, action)));
  const toolbar = createElement("div.toolbar.editor", {}, help, fieldSelect, legend, suggestions, createElement("span.gap"), warning, tableDownload, download);
  return { edits, toolbar, renderLabels, handleKey };
}
