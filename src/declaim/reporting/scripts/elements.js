// The JSON from html_payload.py, and the elements that every view uses. Text is inserted only as text nodes.
"use strict";

const PAGE_SIZE = 50;
const PREVIEW_CHARS = 240;
const data = JSON.parse(document.getElementById("data").textContent);
const texts = data.texts;
const main = document.querySelector("main");

function createElement(spec, properties, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  for (const child of children.flat(2)) if (child) node.append(child);
  return node;
}

const formatNumber = (value) => value.toLocaleString("en-US");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatDuration = (s) => (s >= 1 ? `${s.toFixed(2)} s` : `${(s * 1000).toFixed(s >= 0.01 ? 0 : 2)} ms`);
const capitalize = (text) => text[0].toUpperCase() + text.slice(1);

function decodePairs(flat) {
  return Array.from({ length: flat.length / 2 }, (_, i) => [texts[flat[2 * i]], texts[flat[2 * i + 1]]]);
}

// A <details> whose content is built when it is first opened.
function renderCollapsible(spec, summary, build, open) {
  const node = createElement(spec, { open }, createElement("summary", {}, summary));
  const fill = () => node.open && node.children.length === 1 && node.append(createElement("div.inside", {}, build()));
  node.addEventListener("toggle", fill);
  fill();
  return node;
}

function renderFields(title, flat) {
  const items = decodePairs(flat).map(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return items.length > 0 && createElement("div.fields", {}, createElement("h3", {}, title), createElement("dl", {}, items));
}

const renderError = (error) => error > 0 && createElement("pre.error", {}, texts[error]);

// Render a long list one page at a time.
function renderPagedList(items, view) {
  const list = createElement("div");
  const more = createElement("button.more", { onclick: appendPage });
  let visibleCount = 0;
  function appendPage() {
    list.append(...items.slice(visibleCount, (visibleCount += PAGE_SIZE)).map(view));
    more.hidden = visibleCount >= items.length;
    more.textContent = `Show more (${formatNumber(Math.max(items.length - visibleCount, 0))} left)`;
  }
  appendPage();
  return [list, more];
}

function renderPreview(flat, names) {
  const fields = decodePairs(flat).filter(([name]) => !names || names.has(name));
  return fields.map(([name, value]) =>
    createElement("div.clamp", {}, fields.length > 1 && createElement("span.muted", {}, `${name} `), value.slice(0, PREVIEW_CHARS)));
}

const renderHead = (names) => createElement("thead", {}, createElement("tr", {}, names.map((name) => createElement("th", {}, name))));
const renderChip = (name, count, onclick) => createElement("button.chip", { onclick }, name, createElement("span", {}, formatNumber(count)));

function renderScore(score, hasFailed) {
  if (hasFailed) return createElement("span.badge.failed", {}, "failed");
  return score !== null && createElement(`span.badge.${score < 1 ? "wrong" : "right"}`, {}, String(+score.toFixed(3)));
}

// Show one page of a list in a table body, with a status line and buttons in `toolbar`.
function createPager(renderItem) {
  const status = createElement("span.muted", { role: "status" });
  const previous = createElement("button", { onclick: () => turnPage(-PAGE_SIZE) }, "Previous");
  const next = createElement("button", { onclick: () => turnPage(PAGE_SIZE) }, "Next");
  const toolbar = createElement("div.toolbar", {}, status, createElement("span.gap"), previous, next);
  const pager = { body: createElement("tbody"), toolbar, items: [], start: 0, showPage };
  function showPage(items, start) {
    Object.assign(pager, { items, start });
    const page = items.slice(start, start + PAGE_SIZE);
    pager.body.replaceChildren(...page.map(renderItem));
    status.textContent = page.length ? `${formatNumber(start + 1)}–${formatNumber(start + page.length)} of ${formatNumber(items.length)}` : "No rows match";
    previous.disabled = start === 0;
    next.disabled = start + PAGE_SIZE >= items.length;
    previous.hidden = next.hidden = items.length <= PAGE_SIZE;
  }
  function turnPage(offset) {
    showPage(pager.items, pager.start + offset);
    const section = toolbar.closest("section");
    if (section.getBoundingClientRect().top < 0) section.scrollIntoView();
  }
  return pager;
}
