// An element's data-key attribute names the key that follows or focuses it.
addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target.matches("input")) return event.key === "Escape" ? event.target.blur() : undefined;
  const tiles = [...document.querySelectorAll("a.tile")];
  const step = { j: 1, k: -1 }[event.key];
  const target = step
    ? tiles[Math.max(0, tiles.indexOf(document.activeElement) + step)]
    : [...document.querySelectorAll("[data-key]")].find((element) => element.dataset.key === event.key);
  if (!target) return;
  event.preventDefault();
  if (step || target.matches("input")) target.focus();
  else target.click();
});

// Only the browser knows how large a name is. It moves down past the others, or else is left to the legend.
for (const names of document.querySelectorAll(".names")) {
  const taken = [];
  const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
  for (const [text, { x, y, width, height }] of [...names.children].map((text) => [text, text.getBBox()])) {
    const left = Math.max(0, Math.min(x, names.clientWidth - width));
    const places = [0, 1, 2, 3].map((line) => ({ x: left, y: y + line * (height + 1), width, height }));
    const free = places.find((place) => !taken.some((other) => overlap(place, other)));
    if (!free) {
      text.remove();
      continue;
    }
    taken.push(free);
    text.setAttribute("transform", `translate(${free.x - x} ${free.y - y})`);
  }
}

const searching = document.querySelector("[data-follow]");
if (searching) location.replace(searching.href);

// After Back, the browser may show what was typed last, and not what this page's tiles match.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of document.forms) form.reset();
});
