const tip = document.getElementById("tip");
const readings = document.querySelector("[data-readings]")?.dataset.readings.split("\n");

function detailsAt(event) {
  const chart = event.target.closest("[data-readings]");
  if (!chart) return event.target.dataset?.details;
  const box = chart.getBoundingClientRect();
  return readings[Math.floor(((event.clientX - box.left) / box.width) * readings.length)];
}

document.addEventListener("mousemove", (event) => {
  const details = event.target.closest && detailsAt(event);
  tip.hidden = !details;
  if (!details) return;
  tip.textContent = details;
  const room = document.documentElement;
  const below = event.clientY + 16 + tip.offsetHeight < room.clientHeight;
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, room.clientWidth - tip.offsetWidth), 0)}px`;
  tip.style.top = `${event.clientY + (below ? 16 : -tip.offsetHeight - 8)}px`;
});
