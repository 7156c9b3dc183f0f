// Every page has this.
const $ = (id) => document.getElementById(id);

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Gives the reply's JSON, or throws an error in words for people.
async function post(address, body, signal) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal };
  if ($("api_key")) request.headers.Authorization = "Bearer " + $("api_key").value.trim().replace(/[^ -~]/g, "?");
  const response = await fetch(address, request).catch(() => {
    throw new Error("The server did not answer. Nothing is lost: try again in a moment.");
  });
  const reply = await response.json().catch(() => null); // A proxy answers with a page of its own.
  if (response.ok && reply) return reply;
  const message = reply?.error ?? `The server could not answer (error ${response.status}). Try again in a moment.`;
  throw Object.assign(new Error(message), { status: response.status });
}

function showError(message = "") {
  $("error").textContent = message;
}

function askForKey() {
  $("unlock").hidden = false;
  $("api_key").focus();
  showError("That is not this server's API key. Enter it again.");
}

const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => placeLabels(target)));

// By each name or phrase, in lower case.
function coloursOf({ boxes = {}, evidence = {}, truth = {} }) {
  const names = new Set([boxes, evidence, truth].flatMap(Object.keys).map((name) => name.toLowerCase()));
  return new Map([...names].map((name, place) => [name, COLOURS[place % COLOURS.length]]));
}

// Writes a text with the phrases of `evidence` in their colours. Any that it lacks follow it.
function writePhrases(parent, text, evidence = {}, colours) {
  const phrases = Object.keys(evidence).sort((one, other) => other.length - one.length);
  const escaped = phrases.map((phrase) => phrase.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const pieces = phrases.length ? text.split(new RegExp(`(${escaped.join("|")})`, "i")) : [text];
  const mark = (phrase) => (add(parent, "mark", "", phrase).style.background = colours.get(phrase.toLowerCase()));
  pieces.forEach((piece, place) => (place % 2 ? mark(piece) : parent.append(piece)));
  for (const phrase of phrases.filter((each) => !pieces.some((piece, place) => place % 2 && piece.toLowerCase() === each.toLowerCase()))) {
    parent.append(" ");
    mark(phrase);
  }
}

// Corners are in thousandths of the image. `boxes` has one for each name in the question.
// `evidence` has the model's for each of its phrases, and `truth` the true ones.
function drawBoxes(picture, { boxes = {}, evidence = {}, truth = {} }) {
  picture.querySelectorAll(".box, .tag").forEach((old) => old.remove());
  picture.dataset.boxes = JSON.stringify({ boxes, evidence, truth });
  const colours = coloursOf({ boxes, evidence, truth });
  const percent = (thousandths) => thousandths / 10 + "%";
  const outline = (name, [x1, y1, x2, y2], kind) => {
    const place = { left: percent(x1), top: percent(y1), width: percent(x2 - x1), height: percent(y2 - y1) };
    Object.assign(add(picture, "div", `box ${kind}`).style, place, { borderColor: colours.get(name.toLowerCase()) });
  };
  for (const [name, box] of Object.entries(boxes)) {
    outline(name, box, "named");
    add(picture, "span", "tag", name).style.background = colours.get(name.toLowerCase());
  }
  for (const [kind, phrases] of Object.entries({ truth, evidence })) {
    for (const [phrase, own] of Object.entries(phrases)) own.forEach((box) => outline(phrase, box, kind));
  }
  resized.observe(picture);
  placeLabels(picture);
}

// Each label takes the first free place: down its box's left side, and then anywhere.
function placeLabels(picture) {
  if (!picture.isConnected) return resized.unobserve(picture);
  const taken = [];
  for (const tag of picture.querySelectorAll(".tag")) {
    const [box, width, height] = [tag.previousElementSibling, tag.offsetWidth, tag.offsetHeight || 1];
    const [right, bottom] = [Math.max(picture.clientWidth - width, 0), Math.max(picture.clientHeight - height, 0)];
    const places = [];
    for (const x of [box.offsetLeft, box.offsetLeft + width + 1, box.offsetLeft - width - 1]) {
      const left = Math.min(Math.max(x, 0), right);
      for (let top = Math.min(box.offsetTop, bottom); top <= bottom; top += height + 1) places.push([left, top]);
      for (let top = Math.min(box.offsetTop, bottom); top >= 0; top -= height + 1) places.push([left, top]);
    }
    const free = ([x, y]) => taken.every(([left, top, wide]) => x >= left + wide || left >= x + width || Math.abs(y - top) >= height);
    const [left, top] = places.find(free) ?? places[0];
    taken.push([left, top, width]);
    Object.assign(tag.style, { left: left + "px", top: top + "px" });
  }
}

// A picture that is a button opens at the window's size. Any click, Escape or Back closes it.
document.addEventListener("click", ({ target }) => {
  const small = target.closest("button.picture");
  if (!small) return;
  const dialog = add(document.body, "dialog");
  const [large, image] = [add(dialog, "div", "picture"), small.querySelector("img")];
  large.append(Object.assign(new Image(), { src: image.src, alt: image.alt }));
  large.style.width = "min(max(92vw, 760px), " + (80 * image.naturalWidth) / image.naturalHeight + "vh)"; // A phone scrolls.
  add(dialog, "button", "", "Close");
  dialog.addEventListener("click", () => dialog.close());
  history.pushState({ enlarged: true }, "");
  addEventListener("popstate", () => dialog.close(), { once: true });
  dialog.addEventListener("close", () => {
    dialog.remove();
    if (history.state?.enlarged) history.back();
  });
  dialog.showModal();
  drawBoxes(large, JSON.parse(small.dataset.boxes ?? "{}"));
});

for (const picture of document.querySelectorAll(".picture[data-boxes]")) drawBoxes(picture, JSON.parse(picture.dataset.boxes || "{}"));
