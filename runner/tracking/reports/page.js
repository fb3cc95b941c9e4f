// Hovering over a row or a curve lights its points everywhere, and a click keeps them lit.
const names = JSON.parse(document.body.dataset.names);
const tip = document.getElementById("tip");
const pointsOf = (element) => element.dataset.points.trim().split(" ");
const marked = [...document.querySelectorAll("[data-points]")];
const kept = new Set();

function light(hovered = []) {
  const lit = new Set([...kept, ...hovered]);
  document.body.classList.toggle("focused", lit.size > 0);
  for (const element of marked) {
    element.classList.toggle("lit", pointsOf(element).every((point) => lit.has(point)));
  }
}

for (const row of document.querySelectorAll("tr[data-points], .dot")) {
  const points = pointsOf(row);
  row.onpointerenter = () => light(points);
  row.onpointerleave = () => light();
  row.onclick = () => {
    const release = points.every((point) => kept.has(point));
    points.forEach((point) => (release ? kept.delete(point) : kept.add(point)));
    light();
  };
}

// Each vertex of a chart, with its place as shares of the width and the height.
function verticesOf(svg) {
  const side = svg.viewBox.baseVal.width;
  return [...svg.querySelectorAll(".line")].flatMap((line) =>
    [...line.getAttribute("d").matchAll(/(-?\d+),(-?\d+)/g)].map(([, x, y]) => (
      { point: line.parentNode.dataset.points, layer: line.parentNode.dataset.name, x: x / side, y: y / side }
    )));
}

for (const plot of document.querySelectorAll(".plot")) {
  const [end, low, high, log] = JSON.parse(plot.dataset.axes);
  const about = (value) => Number(value.toPrecision(4)).toLocaleString("en", { maximumSignificantDigits: 4 });
  let vertices;
  plot.onpointermove = ({ clientX, clientY }) => {
    vertices ??= verticesOf(plot.querySelector("svg")).filter(({ y }) => y >= 0 && y <= 1);
    const box = plot.getBoundingClientRect();
    const distance = ({ x, y }) =>
      Math.hypot(box.left + x * box.width - clientX, box.top + y * box.height - clientY);
    const shown = vertices.filter(({ point, layer }) => layer || !kept.size || kept.has(point));
    if (!shown.length) return;
    const { point, layer, x, y } = shown.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const value = log ? high * (low / high) ** y : high + (low - high) * y;
    tip.textContent = `${layer ?? names[point]}\n≈ ${about(value)} at ${document.body.dataset.x} ${about(Math.round(x * end))}`;
    tip.hidden = false;
    tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${clientY + 16}px`;
    light(layer ? [] : [point]);
  };
  plot.onpointerleave = () => {
    tip.hidden = true;
    light();
  };
}
