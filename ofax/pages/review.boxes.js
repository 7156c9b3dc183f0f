// The boxes of the reason, each with its words, in pixels of the first picture.
let marks = [];
let view = {}; // The row in sight, as the server sent it.
const sides = () => [view.pictures[0].width, view.pictures[0].height];

function evidence() {
  const byPhrase = new Map();
  for (const { phrase, box } of marks) byPhrase.set(phrase, [...(byPhrase.get(phrase) ?? []), box]);
  return Object.fromEntries(byPhrase);
}

function setEvidence(given) {
  marks = Object.entries(given ?? {}).flatMap(([phrase, own]) => own.map((box) => ({ phrase, box: [...box] })));
  $("nothing").checked = Boolean(given) && !marks.length;
  $("phrase").value = marks.at(-1)?.phrase ?? "";
  listMarks();
}

function showMarks() {
  if (!view.pictures.length) return;
  const shown = inThousandths({ boxes: view.boxes, evidence: evidence() }, sides());
  drawBoxes($("picture"), shown);
  const colours = coloursOf(shown);
  marks.forEach(({ phrase }, place) => $("boxes").children[place]?.style.setProperty("--colour", colours.get(phrase.toLowerCase())));
  showChanges();
}

function listMarks() {
  $("boxes").replaceChildren();
  for (const mark of marks) {
    const row = add($("boxes"), "div", "controls mark");
    const words = Object.assign(add(row, "input"), { value: mark.phrase, ariaLabel: "The words that this box is for" });
    words.addEventListener("input", () => {
      mark.phrase = words.value;
      showMarks();
    });
    editBox(row, mark.phrase, mark.box, showMarks, () => removeMark(mark));
  }
  $("empty").hidden = marks.length > 0;
  showMarks();
}

function removeMark(mark) {
  marks = marks.filter((other) => other !== mark);
  showError();
  listMarks();
}

// Without words of its own, a box is for the whole reason.
function newMark() {
  const phrase = $("phrase").value.trim() || $("reason").value.trim();
  showError(phrase ? "" : "Write the reason first. A box is for some of its words.");
  return phrase ? { phrase } : null;
}

function addByNumbers() {
  const mark = newMark();
  if (!mark) return;
  marks.push({ ...mark, box: middleBox(sides()) });
  listMarks();
  $("boxes").lastChild.querySelector("[type=number]").select();
}

$("picture").addEventListener("pointerdown", (down) => {
  const mark = !view.blind && startsABox(down, $("picture")) && newMark();
  if (!mark) return;
  const others = marks;
  const follow = (box) => {
    marks = box ? [...others, { ...mark, box }] : others;
    showMarks();
  };
  dragBox(down, $("picture"), sides(), follow, listMarks);
});
$("draw").addEventListener("click", () => {
  setDrawing($("picture"), !$("picture").classList.contains("drawing"));
  $("picture").scrollIntoView({ block: "nearest" });
});
$("numbers").addEventListener("click", addByNumbers);
$("reason").addEventListener("select", ({ target }) => {
  const selected = target.value.slice(target.selectionStart, target.selectionEnd).trim();
  if (selected && selected !== target.value.trim()) $("phrase").value = selected;
});
