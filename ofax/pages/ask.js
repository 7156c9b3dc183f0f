"use strict";
const $ = (id) => document.getElementById(id);
const boxes = new Map(); // A name to its corners, as shares of the picture's sides.
let image = null;

function say({ answer = "", explanation = "", error = "" }) {
  $("answer").textContent = answer;
  $("explanation").textContent = explanation && `because ${explanation}`;
  $("error").textContent = error;
}

function drawBoxes() {
  $("picture").querySelectorAll(".box").forEach((box) => box.remove());
  for (const [name, [x1, y1, x2, y2]] of boxes) {
    const box = Object.assign(document.createElement("div"), { className: "box" });
    const percent = (share) => `${100 * share}%`;
    Object.assign(box.style, { left: percent(x1), top: percent(y1), width: percent(x2 - x1), height: percent(y2 - y1) });
    box.append(Object.assign(document.createElement("span"), { textContent: name }));
    $("picture").append(box);
  }
  $("names").textContent = boxes.size ? `Use these names in the texts: ${[...boxes.keys()].join(", ")}.` : "";
}

function clearBoxes() {
  boxes.clear();
  drawBoxes();
}

function take(file) {
  if (!file) return;
  const reader = new FileReader();
  reader.onload = () => {
    $("photo").src = image = reader.result;
    $("picture").hidden = false;
    clearBoxes();
    say({});
  };
  reader.readAsDataURL(file);
}

function place(event) {
  const { left, top, width, height } = $("photo").getBoundingClientRect();
  return [(event.clientX - left) / width, (event.clientY - top) / height].map((share) => Math.min(Math.max(share, 0), 1));
}

function dragBox(down) {
  if ($("more").hidden) return;
  const kind = $("kind").value.trim() || "thing";
  let number = 0;
  while (boxes.has(kind + number)) number += 1;
  const [name, [x0, y0]] = [kind + number, place(down)];
  $("picture").setPointerCapture(down.pointerId);
  $("picture").onpointermove = (move) => {
    const [x, y] = place(move);
    boxes.delete(name);
    if (x !== x0 && y !== y0) boxes.set(name, [Math.min(x0, x), Math.min(y0, y), Math.max(x0, x), Math.max(y0, y)]);
    drawBoxes();
  };
  $("picture").onlostpointercapture = () => ($("picture").onpointermove = null);
}

function request() {
  const body = { task: $("task").value, text: $("text").value, image };
  if ($("more").hidden) return body;
  const sides = [$("photo").naturalWidth, $("photo").naturalHeight];
  const inPixels = ([name, box]) => [name, box.map((share, index) => share * sides[index % 2])];
  const choices = [...document.querySelectorAll(".choice")].map((input) => input.value).filter(Boolean);
  return { ...body, choices, boxes: Object.fromEntries([...boxes].map(inPixels)) };
}

async function ask(event) {
  event.preventDefault();
  if (!image) return say({ error: "Choose a picture first." });
  say({});
  $("ask").disabled = true;
  try {
    const headers = { "Content-Type": "application/json" };
    say(await (await fetch("predict", { method: "POST", headers, body: JSON.stringify(request()) })).json());
  } catch {
    say({ error: "The server did not answer. Check that it is still running, and the picture's size." });
  }
  $("ask").disabled = false;
}

function showTask() {
  $("more").hidden = ["vqax", "esnlive"].includes($("task").value); // These take no choices.
  clearBoxes();
}

showTask();
$("file").addEventListener("change", () => take($("file").files[0]));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  take(event.dataTransfer.files[0]);
});
$("task").addEventListener("change", showTask);
$("picture").addEventListener("pointerdown", dragBox);
$("clear").addEventListener("click", clearBoxes);
$("form").addEventListener("submit", ask);
