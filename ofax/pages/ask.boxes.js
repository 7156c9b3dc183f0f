// The boxes that name objects in the first picture.
const boxes = new Map(); // A name to its corners, in the pixels of the picture as the model sees it.
const sides = () => slots[0].picture?.sides;

function boxesInSight(evidence = {}) {
  return inThousandths({ boxes: Object.fromEntries($("pointing").hidden ? [] : boxes), evidence }, sides());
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
    const edited = () => {
      changed();
      showForm();
    };
    editBox(row, name, box, edited, () => {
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

function drawNamedBox(down) {
  if ($("pointing").hidden || !startsABox(down, $("picture"))) return;
  const name = freeName();
  const follow = (box) => {
    boxes.delete(name);
    if (box) boxes.set(name, box);
    showForm();
  };
  dragBox(down, $("picture"), sides(), follow, () => boxes.has(name) && listBoxes());
}

function mistakeInBoxes() {
  const isOutside = ([, box]) => box.some((value, index) => value < 0 || value > sides()[index % 2]);
  const outside = $("pointing").hidden ? null : [...boxes].find(isOutside);
  return outside ? `The box of ${outside[0]} goes outside the picture, which is ${sides().join(" x ")}.` : "";
}

$("slots").addEventListener("pointerdown", (down) => down.target.closest("#picture") && drawNamedBox(down));
$("draw").addEventListener("click", () => setDrawing($("picture"), !$("picture").classList.contains("drawing")));
$("typed").addEventListener("click", () => {
  boxes.set(freeName(), middleBox(sides()));
  listBoxes();
  $("boxes").lastChild.querySelector("input").focus();
});
