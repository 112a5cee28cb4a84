"use strict";
// A row is [rank, place, key, status, type, failed, details, ...figures]. Rank 0 is the worst.
const RANK = 0, PLACE = 1, KEY = 2, STATUS = 3, TYPE = 4, FAILED = 5, DETAILS = 6, FIGURES = 7;
const PAGE = 20;
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent).sort((a, b) => a[RANK] - b[RANK]);
const headers = [...byId("entries").tHead.rows[0].cells];
const cards = new Map([...document.querySelectorAll(".picture")].map((card) => [card.dataset.key, card]));
let shown = rows, page = 0, opened = null;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {textContent: text, className}));
}

function addLink(parent, key) {
  const link = add(parent, "a");
  link.href = `#${encodeURIComponent(key).replaceAll("%2F", "/")}`;
  add(link, "code", key);
}

function figure(value, title) {
  if (typeof value !== "number") return value === "nan" ? "NaN" : value ?? "";
  if (value === 0) return "0";
  if (title === "Failing") return value < 1e-4 ? "<0.01%" : `${+(100 * value).toPrecision(3)}%`;
  return value < 1e-3 || value >= 1e5 ? value.toExponential(2) : String(+value.toPrecision(3));
}

function drawOpened(body, row) {
  const cell = add(add(body, "tr", "", "opened"), "td");
  cell.colSpan = headers.length;
  for (const text of [row[TYPE], ...row[DETAILS]]) add(cell, "p", text);
  if (cards.has(row[KEY])) cell.append(cards.get(row[KEY]).querySelector(".figures").cloneNode(true));
}

function draw() {
  const body = byId("entries").tBodies[0], first = page * PAGE;
  const visible = shown.slice(first, first + PAGE);
  body.replaceChildren();
  for (const row of visible) {
    const line = add(body, "tr", "", row[KEY] === opened ? "current" : "");
    add(line, "td", row[PLACE] + 1, "number muted wide");
    addLink(add(line, "td", "", "key"), row[KEY]);
    add(add(line, "td"), "span", row[STATUS], `badge ${row[FAILED] ? "fail" : "pass"}`);
    add(line, "td", row[TYPE], "muted wide");
    row.slice(FIGURES).forEach((value, at) => add(line, "td", figure(value, headers[4 + at].textContent), "number"));
    if (row[KEY] === opened) drawOpened(body, row);
  }
  byId("count").textContent = shown.length ? `${first + 1}–${first + visible.length} of ${shown.length}` : "No match";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE >= shown.length;
}

// Whether the parts of a glob follow each other in the text.
function holds(text, parts) {
  let from = 0;
  return parts.every((part) => (from = text.indexOf(part, from)) >= 0 && (from += part.length, true));
}

function select() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).map((word) => word.split("*"));
  const status = byId("status").value, failing = byId("failing").checked;
  shown = rows.filter((row) => {
    if ((status && row[STATUS] !== status) || (failing && !row[FAILED])) return false;
    const texts = [row[KEY].toLowerCase(), `${row[STATUS]} ${row[DETAILS]}`.toLowerCase()];
    // A glob is for the key; a plain word may be in the status or a cause too.
    return words.every((parts) => texts.slice(0, parts.length > 1 ? 1 : 2).some((text) => holds(text, parts)));
  });
  page = 0;
}

function setFilter(query) {
  const given = new URLSearchParams(query);
  byId("filter").value = given.get("q") ?? "";
  byId("status").value = given.get("status") ?? "";
  byId("failing").checked = given.has("failing");
  select();
}

function query() {
  const given = [["q", byId("filter").value], ["status", byId("status").value], ["failing", byId("failing").checked ? "1" : ""]];
  return new URLSearchParams(given.filter(([, value]) => value)).toString();
}

// The address is `#KEY` for an opened entry, or `#?q=...` for a filter.
function remember(hash, isNew) {
  try {
    history[isNew ? "pushState" : "replaceState"](query(), "", hash);
  } catch { /* a notebook's frame has no address */ }
}

function open(key) {
  opened = key;
  if (!shown.some((row) => row[KEY] === key)) setFilter("");
  const at = shown.findIndex((row) => row[KEY] === key);
  page = Math.max(Math.floor(at / PAGE), 0);
  draw();
  if (at < 0) byId("count").textContent = `This page has no entry ${key}`;
  (document.querySelector(".current") ?? byId("table")).scrollIntoView();
}

function keyOf(hash) {
  try { return decodeURIComponent(hash.slice(1)); } catch { return hash.slice(1); }
}

function restore() {
  const isFilter = location.hash.startsWith("#?") || location.hash.length < 2;
  opened = null;
  setFilter(isFilter ? location.hash.slice(2) : history.state ?? "");
  isFilter ? draw() : open(keyOf(location.hash));
}

function onFilter() {
  opened = null;
  select();
  draw();
  remember(`#?${query()}`, !location.hash.startsWith("#?"));
}

function sortBy(header) {
  const at = header.cellIndex, column = at < 4 ? PLACE + at : FIGURES + at - 4;
  const current = header.getAttribute("aria-sort"), rising = current ? current === "descending" : at < 4;
  for (const other of headers) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", rising ? "ascending" : "descending");
  // "nan" and "inf" come as text, and are the worst.
  const size = (value) => (typeof value === "number" ? value : value === null ? -1 : Number.MAX_VALUE);
  const compare = at > 0 && at < 4 ? new Intl.Collator("en", {numeric: true}).compare : (a, b) => size(a) - size(b);
  rows.sort((a, b) => (rising ? 1 : -1) * compare(a[column], b[column]));
  select();
  draw();
}

function makeLive(chart) {
  const points = [...chart.querySelectorAll(".point")], plot = chart.firstElementChild;
  const cursor = add(plot, "i", "", "cursor"), readout = chart.nextElementSibling;
  let current = -1;
  function pick(at) {
    current = Math.min(Math.max(at, 0), points.length - 1);
    const {x, key, text} = points[current].dataset;
    Object.assign(cursor.style, {left: `${x}%`, display: "block"});
    readout.replaceChildren();
    addLink(readout, key);
    add(readout, "span", ` ${text}`);
  }
  chart.onclick = (event) => {
    const box = plot.getBoundingClientRect(), x = 100 * (event.clientX - box.left) / box.width;
    const distances = points.map((point) => Math.abs(point.dataset.x - x));
    pick(distances.indexOf(Math.min(...distances)));
  };
  chart.onkeydown = (event) => {
    const to = {ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: points.length}[event.key];
    if (event.key === "Enter") readout.querySelector("a")?.click();
    if (to !== undefined) { event.preventDefault(); pick(to); }
  };
}

add(byId("status"), "option", "Every status").value = "";
for (const status of new Set(rows.map((row) => row[STATUS]))) add(byId("status"), "option", status);
for (const header of headers) header.onclick = () => sortBy(header);
document.querySelectorAll(".chart[tabindex]").forEach(makeLive);
byId("filter").oninput = byId("status").onchange = byId("failing").onchange = onFilter;
byId("previous").onclick = () => { page--; draw(); };
byId("next").onclick = () => { page++; draw(); };
document.onclick = (event) => {
  const hash = event.target.closest("a")?.getAttribute("href");
  if (!hash || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (event.target.closest(".current")) return onFilter();
  remember(hash, true);
  open(keyOf(hash));
  remember(hash, false);
};
window.onpopstate = restore;
restore();
