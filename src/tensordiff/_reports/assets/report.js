"use strict";
// A row is [place, key, status, type, failing, max abs, mean rel, rel L2, details, failed].
const KEY = 1, STATUS = 2, TYPE = 3, FAILING = 4, DETAILS = 8, FAILED = 9;
const PAGE = 20;
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent);
let shown = rows, page = 0;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {textContent: text, className}));
}

function figure(value, column) {
  if (typeof value !== "number") return value ?? "";
  if (value === 0) return "0";
  if (column === FAILING) return value < 1e-4 ? "<0.01%" : `${+(100 * value).toPrecision(3)}%`;
  return value < 1e-3 || value >= 1e5 ? value.toExponential(2) : String(+value.toPrecision(3));
}

function draw() {
  const body = byId("entries").tBodies[0], first = page * PAGE;
  const visible = shown.slice(first, first + PAGE);
  body.replaceChildren();
  for (const row of visible) {
    const line = add(body, "tr");
    add(line, "td", row[0] + 1, "number muted");
    const cell = add(line, "td"), holder = row[DETAILS].length ? add(cell, "details") : cell;
    add(holder === cell ? cell : add(holder, "summary"), "code", row[KEY]);
    for (const text of row[DETAILS]) add(holder, "p", text, "muted");
    add(add(line, "td"), "span", row[STATUS], `badge ${row[FAILED] ? "fail" : "pass"}`);
    add(line, "td", row[TYPE], "muted");
    for (let column = FAILING; column < DETAILS; column++) add(line, "td", figure(row[column], column), "number");
  }
  byId("count").textContent = shown.length ? `${first + 1}–${first + visible.length} of ${shown.length}` : "No match";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE >= shown.length;
}

function select() {
  const words = byId("filter").value.toLowerCase(), status = byId("status").value;
  shown = rows.filter((row) =>
    (!status || row[STATUS] === status) && `${row[KEY]} ${row[DETAILS]}`.toLowerCase().includes(words));
  page = 0;
  draw();
}

function sortBy(header, column) {
  const isText = column >= KEY && column <= TYPE, current = header.getAttribute("aria-sort");
  const rising = current ? current === "descending" : column < FAILING;
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", rising ? "ascending" : "descending");
  // "nan" and "inf" come as text, and are the worst.
  const size = (value) => (typeof value === "number" ? value : value === null ? -1 : Number.MAX_VALUE);
  const compare = isText ? new Intl.Collator("en", {numeric: true}).compare : (a, b) => size(a) - size(b);
  rows.sort((a, b) => (rising ? 1 : -1) * compare(a[column], b[column]));
  select();
}

if (rows.length) {
  add(byId("status"), "option", "Every status").value = "";
  for (const status of new Set(rows.map((row) => row[STATUS]))) add(byId("status"), "option", status);
  for (const header of byId("entries").tHead.rows[0].cells) header.onclick = () => sortBy(header, header.cellIndex);
  byId("filter").oninput = byId("status").onchange = select;
  byId("previous").onclick = () => { page--; draw(); };
  byId("next").onclick = () => { page++; draw(); };
  draw();
}
