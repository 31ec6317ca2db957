"use strict";
const element = (id) => document.getElementById(id);
const { points, blocks, colors, view } = JSON.parse(element("data").textContent);
const HINT = "Drag or use the arrow keys to rotate, and scroll to zoom. The scan runs from blue to yellow. "
  + "Point at a token, here or in a chart, for its values.";
const MARGIN = { left: 32, right: 8, top: 8, bottom: 18 };
const MAGNIFIED = 12;
const space = element("space");
let block = blocks[0], token = null, zoom = 1;

const shown = (layer) => element(`show-${layer}`).checked;
const plus = (a, b) => a.map((value, axis) => value + b[axis]);
const tipsOf = (each) => (each.displacement ?? []).map((vector, i) => plus(each.centres[i], vector));
const radiusOf = (list) => list.reduce((most, point) => Math.max(most, Math.hypot(...point)), 0) || 1;
const radius = { cloud: radiusOf(points), arrows: radiusOf([...points, ...blocks.flatMap(tipsOf)]) };

// A cleared canvas, whose unit is the CSS pixel.
function begin(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas, pen = canvas.getContext("2d");
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

function line(pen, from, to, color, width = 1) {
  Object.assign(pen, { strokeStyle: color, lineWidth: width });
  pen.beginPath();
  pen.moveTo(from[0], from[1]);
  pen.lineTo(to[0], to[1]);
  pen.stroke();
}

function dot(pen, [x, y], color, size) {
  pen.fillStyle = color;
  pen.beginPath();
  pen.arc(x, y, size, 0, 2 * Math.PI);
  pen.fill();
}

function arrow(pen, from, to, color, width) {
  const [dx, dy] = [from[0] - to[0], from[1] - to[1]], size = Math.min(8, Math.hypot(dx, dy) / 2);
  line(pen, from, to, color, width);
  for (const angle of [Math.atan2(dy, dx) - 0.4, Math.atan2(dy, dx) + 0.4]) {
    line(pen, to, [to[0] + size * Math.cos(angle), to[1] + size * Math.sin(angle)], color, width);
  }
}

function label(pen, text, x, y, align) {
  Object.assign(pen, { fillStyle: "#666", textAlign: align });
  pen.fillText(text, x, y);
}

// The place on the screen, and the nearness to the viewer.
function project([x, y, z]) {
  const { clientWidth: width, clientHeight: height } = space, { sin, cos } = Math;
  const scale = zoom * 0.48 * Math.min(width, height) / (shown("arrows") ? radius.arrows : radius.cloud);
  const right = x * cos(view.turn) - z * sin(view.turn), front = x * sin(view.turn) + z * cos(view.turn);
  const up = y * cos(view.tilt) - front * sin(view.tilt);
  return [width / 2 + scale * right, height / 2 - scale * up, y * sin(view.tilt) + front * cos(view.tilt)];
}

function drawSpace() {
  const pen = begin(space);
  const [centres, path, tips] = [block.centres, block.path, tipsOf(block)].map((list) => list.map(project));
  if (shown("cloud")) {
    for (const point of points.map(project)) {
      pen.globalAlpha = 0.4 + 0.3 * point[2] / radius.cloud;
      dot(pen, point, "#888", 1.3);
    }
  }
  pen.globalAlpha = 0.45;
  if (shown("fixed")) centres.slice(1).forEach((centre, i) => line(pen, centres[i], centre, "#000", 4));
  if (shown("arrows")) tips.forEach((tip, i) => arrow(pen, centres[i], tip, "#0a8f8f", 1));
  pen.globalAlpha = 1;
  if (shown("path")) path.slice(1).forEach((place, i) => line(pen, path[i], place, colors[i + 1], 2));
  centres.forEach((centre, i) => dot(pen, centre, colors[i], 3));
  if (token !== null) {
    if (tips.length && shown("arrows")) arrow(pen, centres[token], tips[token], "#000", 2);
    dot(pen, centres[token], "#000", 7);
    dot(pen, centres[token], colors[token], 4);
  }
}

// The inside of a chart, with a column and a row for each token.
function frame(canvas) {
  const { left, top } = MARGIN, count = block.centres.length;
  const right = canvas.clientWidth - MARGIN.right, bottom = canvas.clientHeight - MARGIN.bottom;
  return { left, top, right, bottom, count, column: (right - left) / count, row: (bottom - top) / count };
}

function drawChart(id, drawInside) {
  const pen = begin(element(id)), box = frame(element(id));
  if (!block[id]) return label(pen, "not used in this model", (box.left + box.right) / 2, box.bottom / 2, "center");
  pen.strokeStyle = "#ddd";
  pen.strokeRect(box.left, box.top, box.right - box.left, box.bottom - box.top);
  label(pen, "token 1", box.left, box.bottom + 10, "left");
  label(pen, box.count, box.right, box.bottom + 10, "right");
  drawInside(pen, box);
}

function drawSeries(id, low, rest, high) {
  drawChart(id, (pen, { left, top, bottom, column }) => {
    const y = (value) => bottom - (bottom - top) * (value - low) / (high - low);
    for (const tick of [low, (low + high) / 2, high]) label(pen, tick, left - 5, y(tick), "right");
    block[id].forEach((value, i) => {
      const x = left + (i + 0.5) * column;
      line(pen, [x, y(rest)], [x, y(value)], i === token ? "#000" : "#ddd");
      dot(pen, [x, y(value)], i === token ? "#000" : colors[i], i === token ? 4 : 2);
    });
  });
}

// The weights among `count` tokens from `first` on.
function drawMatrix(pen, left, top, width, height, first, count) {
  const column = width / count, row = height / count;
  pen.fillStyle = "#f7fbff";
  pen.fillRect(left, top, width, height);
  pen.fillStyle = "#e4e4e4";
  if (token !== null) pen.fillRect(left, top + (token - first) * row, width, row);
  pen.fillStyle = "#08306b";
  block.reads.slice(first, first + count).forEach((pairs, slot) => pairs.forEach(([read, weight]) => {
    pen.globalAlpha = read >= first && read < first + count ? Math.sqrt(weight) : 0;
    pen.fillRect(left + (read - first) * column, top + slot * row, column, row);
  }));
  pen.globalAlpha = 1;
  line(pen, [left, top], [left + width, top + height], "#d62728", 0.5);
}

function drawReads() {
  drawChart("reads", (pen, { left, top, right, bottom, count }) => {
    label(pen, 1, left - 5, top + 4, "right");
    label(pen, count, left - 5, bottom - 4, "right");
    drawMatrix(pen, left, top, right - left, bottom - top, 0, count);
    const side = 0.42 * Math.min(right - left, bottom - top), near = Math.min(MAGNIFIED, count);
    const first = Math.max(0, Math.min(count - near, (token ?? count >> 1) - (near >> 1)));
    drawMatrix(pen, right - side - 4, top + 4, side, side, first, near);
    pen.strokeStyle = "#888";
    pen.strokeRect(right - side - 4, top + 4, side, side);
    label(pen, `tokens ${first + 1} to ${first + near}`, right - 4, top + side + 14, "right");
  });
}

function describeToken() {
  const parts = [`Token ${token + 1}`];
  if (block.displacement) parts.push(`|Δp| ${Math.hypot(...block.displacement[token]).toFixed(3)}`);
  if (block.shift) parts.push(`Δt ${block.shift[token].toFixed(3)}`);
  if (block.gain) parts.push(`gain ${block.gain[token].toFixed(3)}`);
  if (block.reads) {
    const most = block.reads[token].filter(([, weight]) => weight >= 0.005).sort((a, b) => b[1] - a[1]).slice(0, 4);
    parts.push(`its slot reads ${most.map(([read, w]) => `${Math.round(100 * w)}% of token ${read + 1}`).join(", ")}`);
  }
  return parts.join(" · ");
}

function draw() {
  buttons.forEach((button, i) => button.setAttribute("aria-pressed", blocks[i] === block));
  element("summary").textContent = block.summary;
  element("token").textContent = token === null ? HINT : describeToken();
  element("show-arrows").disabled = !block.displacement;
  element("show-fixed").disabled = !block.reads;
  drawSpace();
  drawSeries("shift", -block.reach, 0, block.reach);
  drawSeries("gain", 1, 1, 2);
  drawReads();
}

function rotate(right, down) {
  view.turn -= right;
  view.tilt = Math.max(-Math.PI / 2, Math.min(Math.PI / 2, view.tilt + down));
  draw();
}

function pointAt(index) {
  token = index >= 0 && index < block.centres.length ? index : null;
  draw();
}

const buttons = blocks.map((each, i) => {
  const button = element("blocks").appendChild(document.createElement("button"));
  button.textContent = `Block ${i + 1}`;
  button.onclick = () => { block = each; pointAt(-1); };
  return button;
});

let dragged = null;
space.onpointerdown = (event) => { dragged = event; space.setPointerCapture(event.pointerId); };
space.onlostpointercapture = () => { dragged = null; };
space.onpointermove = (event) => {
  if (dragged) {
    rotate((event.clientX - dragged.clientX) / 150, (event.clientY - dragged.clientY) / 150);
    dragged = event;
  } else {
    const distances = block.centres.map(project).map(([x, y]) => Math.hypot(x - event.offsetX, y - event.offsetY));
    pointAt(distances.indexOf(Math.min(12, ...distances)));
  }
};
space.onkeydown = (event) => {
  const turn = { ArrowLeft: [-0.1, 0], ArrowRight: [0.1, 0], ArrowUp: [0, -0.1], ArrowDown: [0, 0.1] }[event.key];
  if (turn) { event.preventDefault(); rotate(...turn); }
};
space.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoom = Math.max(0.3, Math.min(20, zoom * Math.exp(-event.deltaY / 600)));
  draw();
}, { passive: false });
for (const id of ["shift", "gain", "reads"]) {
  element(id).onpointermove = (event) => {
    const { left, top, column, row } = frame(element(id));
    pointAt(Math.floor(id === "reads" ? (event.offsetY - top) / row : (event.offsetX - left) / column));
  };
}
for (const canvas of document.querySelectorAll("canvas")) canvas.onpointerleave = () => pointAt(-1);
document.querySelector("nav").onchange = window.onresize = draw;
draw();
