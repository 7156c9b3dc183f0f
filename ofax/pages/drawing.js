// Drawing boxes, by mouse, finger or numbers. Corners are in pixels of a picture with these `sides`.
function inThousandths({ boxes, evidence }, sides) {
  const scaled = (box) => box.map((value, index) => (1000 * value) / sides[index % 2]);
  const mapped = (named, change) => Object.fromEntries(Object.entries(named).map(([name, own]) => [name, change(own)]));
  return { boxes: mapped(boxes, scaled), evidence: mapped(evidence, (own) => own.map(scaled)) };
}

const middleBox = (sides) => [1, 1, 3, 3].map((quarters, index) => Math.round((quarters * sides[index % 2]) / 4));

function editBox(row, name, box, onChange, onDelete) {
  ["left", "top", "right", "bottom"].forEach((side, index) => {
    const input = Object.assign(add(row, "input"), { type: "number", value: Math.round(box[index]), title: side, ariaLabel: `${name}, ${side}` });
    input.addEventListener("input", () => {
      box[index] = Number(input.value);
      onChange();
    });
  });
  Object.assign(add(row, "button", "", "Delete"), { type: "button", ariaLabel: `Delete ${name}` }).addEventListener("click", onDelete);
}

function setDrawing(picture, on) {
  picture.classList.toggle("drawing", on); // Only then does a finger not scroll.
  $("draw").ariaPressed = on;
  $("draw").classList.toggle("main", on);
}

function startsABox(down, picture) {
  return !down.button && (down.pointerType !== "touch" || picture.classList.contains("drawing"));
}

// `onMove` gets the box so far, or null while it has no area.
function dragBox(down, picture, sides, onMove, onEnd) {
  const place = (event) => {
    const { left, top, width, height } = picture.querySelector("img").getBoundingClientRect();
    const shares = [(event.clientX - left) / width, (event.clientY - top) / height];
    return shares.map((share, index) => Math.round(Math.min(Math.max(share, 0), 1) * sides[index]));
  };
  const [x0, y0] = place(down);
  picture.setPointerCapture(down.pointerId);
  picture.onpointermove = (move) => {
    const [x, y] = place(move);
    onMove(x !== x0 && y !== y0 ? [Math.min(x0, x), Math.min(y0, y), Math.max(x0, x), Math.max(y0, y)] : null);
  };
  picture.onpointerup = picture.onpointercancel = () => {
    picture.onpointermove = picture.onpointerup = picture.onpointercancel = null;
    setDrawing(picture, false);
    onEnd();
  };
}
