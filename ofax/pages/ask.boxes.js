// The boxes that name objects in the first picture.
const boxes = new Map(); // A name to its corners, in the pixels of the picture as the model sees it.
const sides = () => slots[0].picture.sides;

function boxesInSight(evidence = {}) {
  const inThousandths = (box) => box.map((value, index) => (1000 * value) / sides()[index % 2]);
  const named = $("pointing").hidden ? [] : [...boxes];
  return {
    boxes: Object.fromEntries(named.map(([name, box]) => [name, inThousandths(box)])),
    evidence: Object.fromEntries(Object.entries(evidence).map(([phrase, own]) => [phrase, own.map(inThousandths)])),
  };
}

function showBoxes() {
  $("pointing").hidden = !(task().takes_boxes && slots[0]?.picture);
  if ($("picture")) drawBoxes($("picture"), boxesInSight());
}

// On a phone the form lies between the picture and the answer, so the answer has its own copy.
function showEvidence(evidence) {
  if (!Object.keys(evidence).length) return;
  const picture = Object.assign(add($("result"), "button", "picture"), { id: "evidence", type: "button", title: "Enlarge" });
  Object.assign(add(picture, "img"), { src: $("photo").src, alt: "The picture, with the model's boxes" });
  drawBoxes(picture, boxesInSight(evidence));
}

function listBoxes() {
  $("boxes").replaceChildren();
  for (const [name, box] of boxes) {
    const row = add($("boxes"), "div", "controls");
    add(row, "b", "", name);
    ["left", "top", "right", "bottom"].forEach((side, index) => {
      const input = Object.assign(add(row, "input"), { type: "number", value: box[index], title: side, ariaLabel: `${name}, ${side}` });
      input.addEventListener("input", () => {
        box[index] = Number(input.value);
        changed();
        showForm();
      });
    });
    Object.assign(add(row, "button", "", "Delete"), { ariaLabel: `Delete ${name}` }).addEventListener("click", () => {
      boxes.delete(name);
      listBoxes();
      $("typed").focus();
    });
  }
  changed();
  showForm();
}

function freeName() {
  const kind = $("kind").value.trim() || "thing";
  let number = 0;
  while (boxes.has(kind + number)) number += 1;
  return kind + number;
}

function setDrawing(on) {
  $("picture").classList.toggle("drawing", on); // Only then does a finger not scroll.
  $("draw").ariaPressed = on;
  $("draw").classList.toggle("main", on);
}

function dragBox(down) {
  const armed = $("picture").classList.contains("drawing");
  if ($("pointing").hidden || down.button || (down.pointerType === "touch" && !armed)) return;
  const place = (event) => {
    const { left, top, width, height } = $("photo").getBoundingClientRect();
    const shares = [(event.clientX - left) / width, (event.clientY - top) / height];
    return shares.map((share, index) => Math.round(Math.min(Math.max(share, 0), 1) * sides()[index]));
  };
  const [name, [x0, y0]] = [freeName(), place(down)];
  $("picture").setPointerCapture(down.pointerId);
  $("picture").onpointermove = (move) => {
    const [x, y] = place(move);
    boxes.delete(name);
    if (x !== x0 && y !== y0) boxes.set(name, [Math.min(x0, x), Math.min(y0, y), Math.max(x0, x), Math.max(y0, y)]);
    showForm();
  };
  $("picture").onpointerup = $("picture").onpointercancel = () => {
    $("picture").onpointermove = $("picture").onpointerup = $("picture").onpointercancel = null;
    setDrawing(false);
    if (boxes.has(name)) listBoxes();
  };
}

function mistakeInBoxes() {
  const isOutside = ([, box]) => box.some((value, index) => value < 0 || value > sides()[index % 2]);
  const outside = $("pointing").hidden ? null : [...boxes].find(isOutside);
  return outside ? `The box of ${outside[0]} goes outside the picture, which is ${sides().join(" x ")}.` : "";
}

$("slots").addEventListener("pointerdown", (down) => down.target.closest("#picture") && dragBox(down));
$("draw").addEventListener("click", () => setDrawing(!$("picture").classList.contains("drawing")));
$("typed").addEventListener("click", () => {
  boxes.set(freeName(), [1, 1, 3, 3].map((quarters, index) => Math.round((quarters * sides()[index % 2]) / 4)));
  listBoxes();
  $("boxes").lastChild.querySelector("input").focus();
});
