"use strict";
// A row is [rank, place, key, status, type, failed, details, ...figures]. Rank 0 is the worst.
const RANK = 0, PLACE = 1, KEY = 2, STATUS = 3, TYPE = 4, FAILED = 5, DETAILS = 6, FIGURES = 7;
const PAGE = 20;
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent).sort((a, b) => a[RANK] - b[RANK]);
const keys = new Set(rows.map((row) => row[KEY]));
const headers = [...byId("entries").tHead.rows[0].cells];
const cards = new Map([...document.querySelectorAll(".picture")].map((card) => [card.dataset.key, card]));
// With the filter's controls, these are the whole view. `sort` is a column's name, after "-" if it falls.
let shown = rows, page = 0, sort = "", opened = null;

const columnOf = ({cellIndex: at}) => (at < 4 ? PLACE + at : FIGURES + at - 4);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {textContent: text, className}));
}

const hashOf = (key) => `#${encodeURIComponent(key).replaceAll("%2F", "/")}`;

function addLink(parent, key) {
  const link = add(parent, "a");
  if (keys.has(key)) link.href = hashOf(key);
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
  cell.colSpan = headers.filter((header) => !header.hidden).length;
  for (const text of [row[TYPE], ...row[DETAILS]]) add(cell, "p", text);
  if (cards.has(row[KEY])) cell.append(cards.get(row[KEY]).querySelector(".figures").cloneNode(true));
}

function toneOf(row) {
  if (row[FAILED]) return "fail";
  if (row[STATUS] === "undecided") return "undecided";
  return ["missing", "unexpected", "not compared"].includes(row[STATUS]) ? "neutral" : "pass";
}

function draw() {
  const body = byId("entries").tBodies[0], first = page * PAGE;
  const visible = shown.slice(first, first + PAGE);
  body.replaceChildren();
  for (const row of visible) {
    const line = add(body, "tr", "", row[KEY] === opened ? "current" : "");
    add(line, "td", row[PLACE] + 1, "number muted wide");
    addLink(add(line, "td", "", "key"), row[KEY]);
    add(add(line, "td"), "span", row[STATUS], `badge ${toneOf(row)}`);
    add(line, "td", row[TYPE], "muted wide");
    row.slice(FIGURES).forEach((value, at) => add(line, "td", figure(value, headers[4 + at].textContent), "number"));
    headers.forEach((header, at) => { line.cells[at].hidden = header.hidden; });
    if (row[KEY] === opened) drawOpened(body, row);
  }
  byId("count").textContent = shown.length ? `${first + 1}–${first + visible.length} of ${shown.length}` : "No match";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE >= shown.length;
}

// Numbers as the page folds them: {0-3,7}, or {0,2,4,...20 in all...,38}.
const NUMBERS = String.raw`\{\d(?:[\d,.-]| in all)*\}`;
const WORDS = new RegExp(String.raw`(?:${NUMBERS}|\S)+`, "g");
const WILDCARDS = new RegExp(String.raw`(${NUMBERS}|[*?])`);

// A function from a place in a key to the places where the wildcard can end.
function wildcard(text) {
  if (text === "?") return (key, at) => (at < key.length ? [at + 1] : []);
  const spans = text.slice(1, -1).replace(/,\.\.\..*\.\.\.,/, "-").split(",").map((span) => span.split("-").map(Number));
  return (key, at) => {
    const digits = /^\d*/.exec(key.slice(at))[0];
    return digits && spans.some((span) => span[0] <= +digits && +digits <= span.at(-1)) ? [at + digits.length] : [];
  };
}

// A test of a whole key. It follows every place at once, since a RegExp with many stars can take minutes.
function glob(pattern) {
  const steps = pattern.split(WILDCARDS).map((part, index) => {
    if (index % 2 === 0) return (key, places) => places.filter((at) => key.startsWith(part, at)).map((at) => at + part.length);
    if (part === "*") return (key, [first]) => Array.from({length: key.length - first + 1}, (_, more) => first + more);
    const ends = wildcard(part);
    return (key, places) => places.flatMap((at) => ends(key, at));
  });
  return (key) => {
    let places = [0];
    return steps.every((step) => (places = step(key, places)).length) && places.includes(key.length);
  };
}

function filtered() {
  const typed = byId("filter").value.trim().toLowerCase(), isWholeKey = glob(typed);
  const words = (typed.match(WORDS) ?? []).map((word) => [word, glob(word)]);
  const status = byId("status").value, failing = byId("failing").checked;
  return rows.filter((row) => {
    if ((status && row[STATUS] !== status) || (failing && !row[FAILED])) return false;
    const key = row[KEY].toLowerCase(), text = [key, row[STATUS], row[TYPE], ...row[DETAILS]].join("\n").toLowerCase();
    // A key may have spaces, so all that was typed is tried as one pattern too.
    return words.every(([word, isKey]) => text.includes(word) || isKey(key)) || isWholeKey(key);
  });
}

function select() {
  shown = filtered();
  const falls = sort.startsWith("-"), header = headers.find((each) => each.dataset.name === sort.slice(+falls));
  for (const other of headers) other.removeAttribute("aria-sort");
  if (!header) return;
  header.setAttribute("aria-sort", falls ? "descending" : "ascending");
  // "nan" and "inf" come as text, and are the worst.
  const size = (value) => (typeof value === "number" ? value : value === null ? -1 : Number.MAX_VALUE);
  const column = columnOf(header), isText = column > PLACE && column < FIGURES;
  const compare = isText ? new Intl.Collator("en", {numeric: true}).compare : (a, b) => size(a) - size(b);
  shown.sort((a, b) => (falls ? -1 : 1) * compare(a[column], b[column]));
}

function setFilter(given) {
  byId("filter").value = given.get("q") ?? "";
  byId("status").value = given.get("status") ?? "";
  byId("failing").checked = given.has("failing");
  select();
}

// The address holds the whole view: `#KEY?q=...&sort=...&page=...`, where each part may be absent.
function remember(isNew) {
  const view = {
    q: byId("filter").value, status: byId("status").value, failing: byId("failing").checked && 1,
    sort, page: opened === null && page && page + 1,
  };
  const query = new URLSearchParams(Object.entries(view).filter(([, value]) => value)).toString();
  try {
    history[isNew ? "pushState" : "replaceState"]("seen", "", hashOf(opened ?? "") + (query && `?${query}`));
  } catch { /* a notebook's frame has no address */ }
}

function decoded(text) {
  try { return decodeURIComponent(text); } catch { return text; }
}

function open(key) {
  opened = key;
  if (!shown.some((row) => row[KEY] === key)) setFilter(new URLSearchParams());
  page = Math.max(Math.floor(shown.findIndex((row) => row[KEY] === key) / PAGE), 0);
  draw();
  if (!keys.has(key)) byId("count").textContent = `This page has no entry ${key}`;
}

function focusRow(key) {
  [...document.querySelectorAll(".key a")].find((link) => link.textContent === key)?.focus({preventScroll: true});
}

// The eye and the keyboard both go to the opened row, or else to the table.
function goToTable() {
  (document.querySelector(".current") ?? byId("table")).scrollIntoView();
  (document.querySelector(".current a") ?? byId("table")).focus({preventScroll: true});
}

function restore() {
  const hash = location.hash.slice(1), wasOpened = opened;
  const [, key, query] = hash && keys.has(decoded(hash)) ? [hash, hash, ""] : /^([^?]*)\??(.*)$/s.exec(hash);
  const given = new URLSearchParams(query);
  sort = given.get("sort") ?? "";
  opened = null;
  setFilter(given);
  page = Math.max(Math.min(parseInt(given.get("page")) || 1, Math.ceil(shown.length / PAGE)), 1) - 1;
  key ? open(decoded(key)) : draw();
  focusRow(opened ?? wasOpened);
  return hash !== "";
}

// A change of the view closes the opened row, and Back opens it again.
function change(toPage) {
  const isNew = opened !== null || !location.hash;
  opened = null;
  page = toPage;
  select();
  draw();
  remember(isNew);
}

function sortBy(header) {
  const name = header.dataset.name, first = header.cellIndex < 4 ? name : `-${name}`;
  sort = sort === name ? `-${name}` : sort === `-${name}` ? name : first;
  change(0);
}

function turn(by, button, other) {
  change(page + by);
  if (button.disabled) other.focus();
}

function follow(event) {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const key = decoded(link.getAttribute("href").slice(1));
  if (link.closest(".current")) {
    change(page);
    return focusRow(key);
  }
  open(key);
  remember(true);
  goToTable();
}

function makeLive(chart) {
  const points = [...chart.querySelectorAll(".point")], plot = chart.firstElementChild;
  const cursor = add(plot, "i", "", "cursor"), readout = chart.nextElementSibling;
  let current = -1;
  function pick(at) {
    points[current]?.classList.remove("picked");
    current = Math.min(Math.max(at, 0), points.length - 1);
    points[current].classList.add("picked");
    const {x, key, text} = points[current].dataset;
    Object.assign(cursor.style, {left: `${x}%`, display: "block"});
    readout.replaceChildren();
    addLink(readout, key);
    add(readout, "span", ` ${text}`);
  }
  chart.onclick = (event) => {
    const box = plot.getBoundingClientRect();
    const distances = points.map(({dataset: {x, y}, classList}) => Math.hypot(
      box.left + box.width * x / 100 - event.clientX,
      classList.contains("column") ? 0 : box.top + box.height * y / 100 - event.clientY,
    ));
    pick(distances.indexOf(Math.min(...distances)));
  };
  chart.onkeydown = (event) => {
    const to = {ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: points.length}[event.key];
    if (event.key === "Enter") { event.preventDefault(); readout.querySelector("a")?.click(); }
    if (to !== undefined) { event.preventDefault(); pick(to); }
  };
}

// On a narrow screen, a map starts where its first failure can be seen.
function showFirstFailure(map) {
  const cells = [...map.querySelectorAll("a:not([tabindex])")], frame = map.parentElement;
  const right = Math.min(...cells.map((cell) => cell.getBoundingClientRect().right));
  if (cells.length) frame.scrollLeft = right - frame.getBoundingClientRect().right + 24;
}

// A column with nothing in it is left out.
for (const header of headers.slice(3)) header.hidden = rows.every((row) => [null, ""].includes(row[columnOf(header)]));
byId("entries").style.setProperty("--figures", headers.slice(4).filter((header) => !header.hidden).length || 1);
add(byId("status"), "option", "Every status").value = "";
for (const status of new Set(rows.map((row) => row[STATUS]))) add(byId("status"), "option", status);
for (const header of headers) header.onclick = () => sortBy(header);
document.querySelectorAll(".chart[tabindex]").forEach(makeLive);
document.querySelectorAll(".map").forEach(showFirstFailure);
byId("filter").oninput = byId("status").onchange = byId("failing").onchange = () => change(0);
byId("previous").onclick = () => turn(-1, byId("previous"), byId("next"));
byId("next").onclick = () => turn(1, byId("next"), byId("previous"));
document.onclick = follow;
// After Back, the browser itself returns to where the reader was.
window.onpopstate = (event) => { if (restore() && !event.state) goToTable(); };
if (restore()) goToTable();
