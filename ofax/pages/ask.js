const boxes = new Map(); // A name to its corners, in the pixels of the picture as the model sees it.
let picture = null; // The file in base64, and its sides.
let others = []; // Any further files, in base64.
let adding = false; // Whether the file that is being chosen joins the others.
let rankingChosen = false; // Until then, the page ranks wherever the answers are known.
let asking = new AbortController();
let choosing = new AbortController();

// An answer belongs to what was asked. Any change removes it, or the one that is on its way.
function changed() {
  asking.abort();
  $("result").replaceChildren();
  showError();
}

function choices() {
  if ($("offering").hidden) return [];
  return $("choices").value.split("\n").map((line) => line.trim()).filter(Boolean);
}

function showForm() {
  const task = $("task").value;
  const plain = ["vqax", "esnlive"].includes(task); // These take no choices and no boxes.
  $("untrained").hidden = !$("task").selectedOptions[0].closest("optgroup");
  $("asking").textContent = task === "esnlive" ? "A statement about the picture" : "Question";
  $("offered").textContent = task === "vcr" ? "Four choices, one on each line" : "Choices, if any, one on each line";
  $("offering").hidden = plain;
  $("pointing").hidden = plain || !picture;
  if (!rankingChosen) $("rank_answers").checked = $("rank_answers").dataset.always === "True" || task === "esnlive" || choices().length > 0;
  $("another").hidden = !picture || others.length + 1 >= $("others").dataset.most;
  $("clear").hidden = !picture;
  $("rotating").hidden = plain || !$("rank_answers").checked;
  $("seeding").hidden = !$("sample").checked;
  $("searching").hidden = $("sample").checked;
  const shown = $("pointing").hidden ? [] : [...boxes];
  const inThousandths = ([name, box]) => [name, box.map((value, index) => (1000 * value) / picture.sides[index % 2])];
  drawBoxes($("picture"), Object.fromEntries(shown.map(inThousandths)));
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
    return shares.map((share, index) => Math.round(Math.min(Math.max(share, 0), 1) * picture.sides[index]));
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

// Boxes, and an answer to explain, belong to the pictures that they were given for.
function removePictures() {
  picture = null;
  others = [];
  boxes.clear();
  $("given").value = "";
  $("picture").hidden = true;
  $("others").replaceChildren();
  $("chosen").textContent = "";
  listBoxes();
}

async function inBase64(file) {
  if (file.size > $("file").dataset.megabytes * 2 ** 20) throw new Error(`It is over ${$("file").dataset.megabytes} MB. Scale it down.`);
  return new Promise((onload, onerror) => {
    const reader = Object.assign(new FileReader(), { onload: () => onload(reader.result), onerror: () => onerror(reader.error) });
    reader.readAsDataURL(file);
  });
}

// The server decodes the file, so that we show, and draw on, just what the model will see.
async function take(file, besideTheOthers) {
  if (!file) return;
  choosing.abort();
  const { signal } = (choosing = new AbortController());
  changed();
  $("chosen").textContent = `Opening ${file.name}...`;
  $("ask").disabled = true;
  try {
    const image = await inBase64(file);
    const { width, height, preview } = await post("picture", { image }, signal);
    if (besideTheOthers && picture) {
      others.push(image);
      Object.assign(add($("others"), "img"), { src: preview, alt: `Picture ${others.length + 1}` });
    } else {
      removePictures();
      picture = { image, sides: [width, height], name: file.name };
      $("photo").src = preview;
      $("picture").hidden = false;
    }
  } catch (error) {
    if (signal.aborted) return;
    showError(`${file.name} cannot be used. ${error.message}`);
  }
  $("ask").disabled = false;
  $("chosen").textContent = picture ? picture.name + (others.length ? `, and ${others.length} more` : "") : "";
  showForm();
}

// The browser's own check gives up silently on a field that is out of sight.
function mistake() {
  if (!picture && $("others").dataset.optional !== "True") return "Choose a picture first.";
  const field = [...$("form").elements].find((each) => !each.closest("[hidden]") && !each.checkValidity());
  if (field) {
    $("how").open ||= $("how").contains(field);
    field.focus();
    return `${field.ariaLabel}: ${field.validationMessage}`;
  }
  const isOutside = ([, box]) => box.some((value, index) => value < 0 || value > picture.sides[index % 2]);
  const outside = $("pointing").hidden ? null : [...boxes].find(isOutside);
  return outside ? `The box of ${outside[0]} goes outside the picture, which is ${picture.sides.join(" x ")}.` : "";
}

function request() {
  const sample = $("sample").checked;
  const body = { task: $("task").value, text: $("text").value, sample };
  body.image = picture && !others.length ? picture.image : [picture?.image, ...others].filter(Boolean);
  body.context = $("context").value.trim() || null;
  Object.assign(body, { answer: $("given").value.trim() || null, instruction: $("instruction").value.trim() || null });
  Object.assign(body, { rank_answers: $("rank_answers").checked, ask_why: $("ask_why").checked });
  body.rotate_choices = !$("rotating").hidden && $("rotate_choices").checked;
  Object.assign(body, sample ? { seed: Number($("seed").value), beams: 1 } : { beams: Number($("beams").value) || 1 });
  if ($("offering").hidden) return body;
  return { ...body, choices: choices(), boxes: Object.fromEntries(boxes) };
}

function say({ answer, choice, explanation, confidence, probabilities, cut, context_cut, needs_review }, { choices, answer: given }) {
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  $("result").replaceChildren();
  add($("result"), "p", "", choice ? `${choice} (${answer})` : answer || "(no answer)").id = "answer";
  add($("result"), "p", "", explanation ? `because ${explanation}` : "It gave no reason.").id = "explanation";
  if (given) add($("result"), "p", "note caution", "You gave this answer. The model only explained it.").id = "was-given";
  if (confidence !== undefined) add($("result"), "p", "note", `The model finds this answer ${percent(confidence)} likely.`).id = "confidence";
  if (needs_review) add($("result"), "p", "caution", "Needs review: the model is not sure enough, so a person should check this.").id = "review";
  if (context_cut) add($("result"), "p", "note", "The context was too long, so the model read only its start.");
  if (cut) add($("result"), "p", "note", "The reply was cut off at the server's limit on its length.");
  const list = add($("result"), "dl");
  Object.entries(probabilities ?? {}).forEach(([name, share]) => {
    add(list, "dt", "", percent(share));
    add(list, "dd", "", choice ? choices[name.at(-1)] : name);
  });
  $("result").scrollIntoView({ block: "nearest" });
}

async function ask(event) {
  event.preventDefault();
  changed();
  if (mistake()) return showError(mistake());
  const [{ signal }, body] = [(asking = new AbortController()), request()];
  add($("result"), "p", "note", "Working...");
  add($("result"), "progress");
  try {
    const reply = await post("predict", body, signal);
    if (!signal.aborted) say(reply, body);
  } catch (error) {
    if (signal.aborted) return;
    changed();
    showError(error.message);
  }
}

for (const id of ["choose", "another"]) {
  $(id).addEventListener("click", () => {
    adding = id === "another";
    $("file").click();
  });
}
$("clear").addEventListener("click", removePictures);
$("rank_answers").addEventListener("input", () => (rankingChosen = true));
$("file").addEventListener("change", () => {
  take($("file").files[0], adding);
  adding = false;
  $("file").value = ""; // Or choosing the same file again would be no change.
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  take(event.dataTransfer.files[0], false);
});
$("picture").addEventListener("pointerdown", dragBox);
$("draw").addEventListener("click", () => setDrawing(!$("picture").classList.contains("drawing")));
$("typed").addEventListener("click", () => {
  boxes.set(freeName(), [1, 1, 3, 3].map((quarters, index) => Math.round((quarters * picture.sides[index % 2]) / 4)));
  listBoxes();
  $("boxes").lastChild.querySelector("input").focus();
});
$("form").addEventListener("input", () => {
  changed();
  showForm();
});
$("form").addEventListener("submit", ask);
showForm();
