const tip = document.getElementById("tip");

function formatSize(size) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), 3);
  const digits = { minimumSignificantDigits: 3, maximumSignificantDigits: 3 };
  const value = (size / 1024 ** power).toLocaleString("en", digits);
  return power ? `${value} ${" KMG"[power]}iB` : `${size} B`;
}

// Lets the chart be zoomed, and returns a function that gives its readings under the pointer.
function setUpChart(svg) {
  const [width, height] = [svg.viewBox.baseVal.width, svg.viewBox.baseVal.height];
  const { unit, end, timed } = svg.dataset;
  const [selection, reset] = ["selection", "reset"].map((id) => document.getElementById(id));
  const layers = [...svg.querySelectorAll("path")].map((path) => ({
    name: path.dataset.name,
    steps: [...path.getAttribute("d").matchAll(/H(\d+)V(\d+)/g)].map((step) => [+step[1], +step[2]]),
  }));
  let [left, right, anchor] = [0, width, null];

  function xOf(event) {
    const box = svg.getBoundingClientRect();
    const share = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.9999);
    return left + share * (right - left);
  }

  function nameOf(x) {
    const at = (x / width) * end;
    if (!timed) return `event ${Math.floor(at).toLocaleString("en")}`;
    const digits = 3 + Math.round(Math.log10(width / (right - left)));
    return end < 1e6 ? `${+(at / 1e3).toPrecision(digits)} ms` : `${+(at / 1e6).toPrecision(digits)} s`;
  }

  function show(from, to) {
    if (to - from < 10) return;
    [left, right] = [Math.max(from, 0), Math.min(to, width)];
    svg.setAttribute("viewBox", `${left} ${-height} ${right - left} ${height}`);
    reset.disabled = right - left === width;
    document.querySelectorAll(".chart .x").forEach((label, i, all) => {
      label.textContent = nameOf(left + ((right - left) * i) / (all.length - 1));
    });
  }

  function select(from, to) {
    selection.setAttribute("x", Math.min(from, to));
    selection.setAttribute("width", Math.abs(to - from));
  }

  svg.addEventListener("pointerdown", (event) => {
    anchor = xOf(event);
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", (event) => anchor === null || select(anchor, xOf(event)));
  svg.addEventListener("pointerup", (event) => {
    const ends = [anchor ?? xOf(event), xOf(event)].sort((a, b) => a - b);
    if (ends[1] - ends[0] > (right - left) / 200) show(...ends);
    anchor = null;
    select(0, 0);
  });
  svg.addEventListener("wheel", (event) => {
    const [x, factor] = [xOf(event), event.deltaY < 0 ? 0.8 : 1.25];
    if (factor > 1 && reset.disabled) return; // The page then scrolls.
    event.preventDefault();
    show(x - (x - left) * factor, x + (right - x) * factor);
  }, { passive: false });
  svg.addEventListener("dblclick", () => show(0, width));
  reset.addEventListener("click", () => show(0, width));
  show(0, width);

  return (event) => {
    const x = xOf(event);
    const [reserved, ...tops] = layers.map(({ steps }) => (steps.findLast(([at]) => at <= x)?.[1] ?? 0) * unit);
    const lines = tops.map((top, i) => [top - (tops[i + 1] ?? 0), layers[i + 1].name]);
    return [
      `${nameOf(x)}: ${formatSize(tops[0])} live, ${formatSize(reserved)} reserved`,
      ...lines.filter(([size, name]) => size && name !== "live").map(([size, name]) => `${formatSize(size)}: ${name}`),
    ].join("\n");
  };
}

const chart = document.querySelector(".chart svg");
const readingsAt = chart && setUpChart(chart);

document.addEventListener("mousemove", (event) => {
  const details = chart?.contains(event.target) ? readingsAt(event) : event.target.dataset?.details;
  tip.hidden = !details;
  if (!details) return;
  tip.textContent = details;
  const room = document.documentElement;
  const below = event.clientY + 16 + tip.offsetHeight < room.clientHeight;
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, room.clientWidth - tip.offsetWidth), 0)}px`;
  tip.style.top = `${event.clientY + (below ? 16 : -tip.offsetHeight - 8)}px`;
});
