// Draws a profile. Charts are canvases and the table holds only the rows in view, so thousands of steps stay quick.
// Names reach the page only as text nodes.
"use strict";

const $ = (selector) => document.querySelector(selector);
const spelled = (text) => text.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
const profile = JSON.parse($("#data").textContent, (_, value) => (typeof value === "string" ? spelled(value) : value));
const { steps, tenants, crossings, operators } = profile;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Numbers and colours

const scaled = (base, units) => (value) => {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= base;
  return `${+value.toPrecision(3)} ${units[unit]}`;
};
const bytes = scaled(1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = scaled(1000, ["op", "kop", "Mop", "Gop", "Top"]);
const time = (seconds) => scaled(1000, ["µs", "ms", "s"])(seconds * 1e6);
const rate = (format) => (value) => (value ? `${format(value)}/s` : "");
const share = (seconds) => `${((100 * seconds) / (profile.seconds || 1)).toFixed(1)}%`;
const whole = (value) => value.toLocaleString("en");
const listed = (names) => names.slice(0, 8).join(", ") + (names.length > 8 ? ` and ${names.length - 8} more` : "");
const highest = (items, key) => items.reduce((most, item) => Math.max(most, key(item)), 0);

const PALETTE = ["#3f7fd0", "#ee8a36", "#3aa982", "#d65a7a", "#8b6fd0", "#c9ac2c", "#3fb0c9", "#a9744f", "#86b548"];
const OTHER = "#8d97a8", FED = "#bcc4d1";
const colours = new Map(operators.map(({ operator }, rank) => [operator, PALETTE[rank] ?? OTHER]));
const colourOf = (step) => colours.get(step.operator);
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function swatched(tag, colour, ...children) {
  const made = element(tag, { className: "swatched" }, ...children);
  made.style.setProperty("--colour", colour);
  return made;
}

// What hovering says

const aboutStep = (s) => [
  s.name,
  `Step ${s.step}: ${s.operator} on ${s.worker}, ${time(s.seconds)} (${share(s.seconds)})`,
  s.dispatches ? `${s.kernel}, ${whole(s.workgroups)} workgroups, launched in ${s.dispatches}` : s.kernel,
  `${flops(s.operations)} at ${flops(s.operations_a_second)}/s; ${bytes(s.bytes)} at ${bytes(s.bytes_a_second)}/s`,
  `Computes ${listed(s.layers)}`,
  `Disposes ${listed(s.disposed) || "nothing"}, and leaves ${whole(s.alive)} alive`,
];
const aboutTenant = (t) => [t.name, t.kind, `${bytes(t.size)} at offset ${whole(t.offset)}`, `Steps ${t.first} to ${t.last}`];
const aboutMemory = (s) => [
  `Step ${s.step}: ${s.name}`,
  `${bytes(s.live_bytes)} live, and ${bytes(s.unshared)} with no reuse`,
  `Allocator: ${["used", "busy", "free", "total"].map((key) => `${bytes(s[key])} ${key}`).join(", ")}`,
];

function tell(event, lines) {
  const tip = $("#tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.map((line) => element("div", {}, line)));
  const beside = (at, size, room) => `${Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 0)}px`;
  tip.style.left = 0;
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight);
  tip.style.left = beside(event.clientX, tip.offsetWidth, innerWidth);
}

// The summary

let unshared = 0;
const born = steps.map(() => 0);
for (const tenant of tenants) born[tenant.first] += tenant.size;
for (const step of steps) step.unshared = unshared += born[step.step];
const arenaBytes = highest(tenants, (t) => t.offset + t.size);

$("#device").append(profile.device);
for (const [name, value] of [
  ["Time in steps", time(profile.seconds)],
  ["Steps", whole(steps.length)],
  ["Arena", bytes(arenaBytes)],
  ["Most alive", bytes(highest(steps, (s) => s.live_bytes))],
  ["With no reuse", bytes(unshared)],
  ["Device peak", bytes(profile.peaks.device)],
  ["Host peak", bytes(profile.peaks.host)],
  ["Joint peak", bytes(profile.peaks.joint)],
]) {
  $("#figures").append(element("div", {}, element("dt", {}, name), element("dd", {}, value)));
}
for (const total of operators) {
  const figures = `${time(total.seconds)}, ${share(total.seconds)}`;
  $("#legend").append(swatched("li", colourOf(total), total.operator, element("span", {}, figures)));
  $("#shares").append(element("div", {
    style: `flex: ${(100 * total.seconds) / profile.seconds}; background: ${colourOf(total)}`,
    onpointermove: (event) => tell(event, [total.operator, `${figures}, in ${whole(total.steps)} steps`]),
    onpointerleave: (event) => tell(event),
  }));
}

// The charts, which share their horizontal axis. Each is a list of boxes, with y rising from 0 to `top`.

const LEFT = 68, EDGE = 8, BELOW = 20;
const workers = [...new Set([...steps, ...crossings].map((s) => s.worker))].sort().reverse();
const charts = {
  schedule: { top: workers.length || 1, height: 30 * workers.length, marks: workers.map((w, n) => [n + 0.5, w]) },
  arena: { top: arenaBytes || 1, height: 250 },
  live: { top: unshared || 1, height: 120 },
};
let byTime, extent, view, hovered, dragged;

function layOut() {
  byTime = $("#axis").elements.axis.value === "time";
  const from = (s) => (byTime ? s.start : s.step), to = (s) => (byTime ? s.start + s.seconds : s.step + 1);
  // Steps on different queues may end out of order, and a tensor lasts until all up to its last have ended.
  let latest = 0;
  const ends = steps.map((s) => (latest = Math.max(latest, to(s))));
  const track = (s) => ({ x0: from(s), x1: to(s), y0: workers.indexOf(s.worker) + 0.1, y1: workers.indexOf(s.worker) + 0.9 });
  charts.schedule.boxes = [
    ...steps.map((s) => ({ ...track(s), colour: colourOf(s), label: s.operator, about: () => aboutStep(s) })),
    ...(byTime ? crossings : []).map((c) => ({
      ...track(c), colour: FED, label: c.name, about: () => [c.name, `${bytes(c.size)} in ${time(c.seconds)}`],
    })),
  ];
  charts.arena.boxes = tenants.map((t) => ({
    x0: from(steps[t.first]), x1: ends[t.last], y0: t.offset, y1: t.offset + t.size, label: t.name,
    colour: t.computed && t.kind !== "scratch" ? colourOf(steps[t.first]) : FED, about: () => aboutTenant(t),
  }));
  charts.live.boxes = steps.map((s) => ({
    x0: ends[s.step - 1] ?? 0, x1: ends[s.step], y0: 0, y1: charts.live.top, step: s, about: () => aboutMemory(s),
  }));
  view = extent = [0, highest(charts.schedule.boxes, (box) => box.x1) || 1];
  drawAll();
}

function ticks(low, high, gap) {
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

function drawAxes(pen, chart, width) {
  const rough = ((view[1] - view[0]) * 90) / width, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, byTime ? 0 : 1);
  const [unit, name] = !byTime ? [1, ""] : view[1] < 1e-3 ? [1e6, " µs"] : view[1] < 1 ? [1e3, " ms"] : [1, " s"];
  const [rule, faint] = [themed("rule"), themed("faint")];
  const mark = (line, text, x, y, textAlign) => {
    Object.assign(pen, { fillStyle: rule }).fillRect(...line);
    Object.assign(pen, { fillStyle: faint, textAlign }).fillText(text, x, y);
  };
  for (const at of ticks(...view, gap)) {
    const x = Math.round(chart.x(at)), text = +(at * unit).toPrecision(9) + name;
    mark([x, EDGE, 1, chart.height + 4], text, x, chart.y(0) + 13, x > width - 30 ? "right" : "center");
  }
  const sizes = () => ticks(0, chart.top, 2 ** Math.ceil(Math.log2((chart.top * 28) / chart.height)));
  for (const [at, text] of chart.marks ?? sizes().map((size) => [size, bytes(size)])) {
    mark([LEFT, Math.round(chart.y(at)), width - LEFT - EDGE, 1], text, LEFT - 8, chart.y(at), "right");
  }
}

function pixels(chart, box) {
  const x = Math.max(chart.x(box.x0), LEFT - 2), y = chart.y(box.y1);
  return [x, y, Math.max(Math.min(chart.x(box.x1), chart.x(view[1]) + 2) - x, 1), Math.max(chart.y(box.y0) - y, 1)];
}

function drawBoxes(pen, chart, boxes) {
  for (const box of boxes) {
    const [x, y, w, h] = pixels(chart, box);
    Object.assign(pen, { fillStyle: box.colour }).fillRect(x, y, w - (w > 3), h - (h > 3));
    if (w > 30 && h > 13 && box.label.length * 4 < w && pen.measureText(box.label).width < w - 8) {
      Object.assign(pen, { fillStyle: box.colour === FED ? "#1c2330" : "#fff", textAlign: "center" });
      pen.fillText(box.label, x + w / 2, y + h / 2);
    }
  }
}

function drawCurves(pen, chart, boxes) {
  const follow = (key) => {
    pen.beginPath();
    pen.moveTo(LEFT - 2, chart.y(0));
    for (const box of boxes) {
      const [x, , w] = pixels(chart, box), y = chart.y(box.step[key]);
      pen.lineTo(x, y);
      pen.lineTo(x + w, y);
    }
  };
  follow("live_bytes");
  pen.lineTo(chart.x(Math.min(boxes.at(-1)?.x1 ?? 0, view[1])), chart.y(0));
  Object.assign(pen, { fillStyle: PALETTE[0] }).fill();
  follow("unshared");
  pen.setLineDash([4, 3]);
  Object.assign(pen, { strokeStyle: themed("faint"), lineWidth: 1.5 }).stroke();
  pen.setLineDash([]);
}

function draw(name) {
  const chart = charts[name], canvas = $(`#${name}`), width = canvas.clientWidth, height = EDGE + chart.height + BELOW;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio, style: `height: ${height}px` });
  chart.x = (at) => LEFT + ((at - view[0]) / (view[1] - view[0])) * (width - LEFT - EDGE);
  chart.y = (at) => EDGE + chart.height * (1 - at / chart.top);
  chart.shown = chart.boxes.filter((box) => box.x1 >= view[0] && box.x0 <= view[1]);
  const pen = Object.assign(canvas.getContext("2d"), { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  pen.scale(devicePixelRatio, devicePixelRatio);
  drawAxes(pen, chart, width);
  pen.rect(LEFT, 0, width - LEFT - EDGE, height);
  pen.clip();
  (name === "live" ? drawCurves : drawBoxes)(pen, chart, chart.shown);
  if (chart.shown.includes(hovered)) {
    Object.assign(pen, { strokeStyle: themed("ink"), lineWidth: 1.5 }).strokeRect(...pixels(chart, hovered));
  }
  if (dragged) Object.assign(pen, { fillStyle: "#8884" }).fillRect(dragged[0], EDGE, dragged[1] - dragged[0], chart.height);
}

const drawAll = () => Object.keys(charts).forEach(draw);

// The nearest box within a few pixels, since some are thinner than one.
function boxAt(chart, atX, atY) {
  let nearest, least = 4;
  for (const box of chart.shown) {
    const [x, y, w, h] = pixels(chart, box), distance = Math.max(x - atX, atX - x - w, y - atY, atY - y - h);
    if (distance < least) [nearest, least] = [box, distance];
  }
  return nearest;
}

for (const [name, chart] of Object.entries(charts)) {
  const canvas = $(`#${name}`);
  const hover = (event, box) => {
    tell(event, box?.about());
    if (box === hovered) return;
    hovered = box;
    draw(name);
  };
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    dragged = [event.offsetX, event.offsetX];
  };
  canvas.onpointermove = (event) => {
    if (!dragged) return hover(event, boxAt(chart, event.offsetX, event.offsetY));
    dragged[1] = event.offsetX;
    drawAll();
  };
  canvas.onpointerup = () => {
    const part = (x) => Math.min(Math.max((x - LEFT) / (chart.x(view[1]) - LEFT), 0), 1);
    const [low, high] = (dragged ?? [0, 0]).map(part).sort((a, b) => a - b), span = view[1] - view[0];
    if (high - low > 0.004 && (high - low) * span > extent[1] * 1e-7) view = [view[0] + low * span, view[0] + high * span];
    dragged = null;
    drawAll();
  };
  canvas.onpointercancel = () => (dragged = null);
  canvas.onpointerleave = (event) => hover(event);
  canvas.ondblclick = layOut;
}
$("#axis").onchange = layOut;
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
layOut();

// The table

const ROW = 24, ROWS = 30;
const COLUMNS = [
  ["Step", "step", 66, String],
  ["Layer", "name"],
  ["Operator", "operator", 140],
  ["Kernel", "kernel", 96],
  ["Worker", "worker", 76],
  ["Groups", "workgroups", 76, whole],
  ["Time", "seconds", 72, time],
  ["Arithmetic", "operations_a_second", 100, rate(flops)],
  ["Traffic", "bytes_a_second", 94, rate(bytes)],
  ["Scratch", "scratch_bytes", 80, bytes],
  ["Live", "live_bytes", 80, bytes],
];
const sorted = [...steps];

function cell(step, [, key, , format]) {
  if (format) return element("td", {}, format(step[key]));
  if (key === "name") return element("td", { className: "text path" }, element("bdi", {}, step.name));
  return element("td", { className: "text" }, key === "operator" ? swatched("span", colourOf(step), step[key]) : step[key]);
}

function showRows() {
  const first = Math.floor($("#scroller").scrollTop / ROW), shown = sorted.slice(first, first + ROWS);
  const gap = (rows) => element("tr", { style: `height: ${rows * ROW}px` });
  const row = (step) =>
    element("tr", { onpointermove: (event) => tell(event, aboutStep(step)) }, ...COLUMNS.map((column) => cell(step, column)));
  $("tbody").replaceChildren(gap(first), ...shown.map(row), gap(sorted.length - first - shown.length));
}

for (const [title, key, width, format] of COLUMNS) {
  const heading = element("th", { className: format ? "" : "text", style: width ? `width: ${width}px` : "" });
  heading.onclick = () => {
    const rising = heading.ariaSort ? heading.ariaSort === "descending" : !format || key === "step";
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = rising ? "ascending" : "descending";
    const collator = new Intl.Collator("en", { numeric: true });
    sorted.sort((a, b) => (rising ? 1 : -1) * (format ? a[key] - b[key] : collator.compare(a[key], b[key])));
    $("#scroller").scrollTop = 0;
    showRows();
  };
  heading.append(element("button", {}, title));
  $("thead tr").append(heading);
}
$("#scroller").onscroll = showRows;
$("tbody").onpointerleave = (event) => tell(event);
$("th").click();
