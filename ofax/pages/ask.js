const boxes = new Map(); // A name to its corners, in the pixels of the picture as the model sees it.
let picture = null; // The file in base64, and its sides.
let asking = new AbortController();
let choosing = new AbortController();

// An answer belongs to what was asked. Any change removes it, or the one that is on its way.
function changed() {
  asking.abort();
  $("result").replaceChildren();
  showError();
}

function showForm() {
  const task = $("task").value;
  const plain = ["vqax", "esnlive"].includes(task); // These take no choices and no boxes.
  $("untrained").hidden = !$("task").selectedOptions[0].closest("optgroup");
  $("asking").textContent = task === "esnlive" ? "A statement about the picture" : "Question";
  $("offered").textContent = task === "vcr" ? "Four choices, one on each line" : "Choices, if any, one on each line";
  $("offering").hidden = plain;
  $("pointing").hidden = plain || !picture;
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

// The server decodes the file, so that we show, and draw on, just what the model will see.
async function take(file) {
  if (!file) return;
  choosing.abort();
  const { signal } = (choosing = new AbortController());
  [picture, $("picture").hidden, $("chosen").textContent] = [null, true, `Opening ${file.name}...`];
  boxes.clear();
  listBoxes();
  try {
    if (file.size > $("file").dataset.megabytes * 2 ** 20) throw new Error(`${file.name} is over ${$("file").dataset.megabytes} MB. Scale it down.`);
    const image = await new Promise((onload, onerror) => {
      const reader = Object.assign(new FileReader(), { onload: () => onload(reader.result), onerror: () => onerror(reader.error) });
      reader.readAsDataURL(file);
    });
    const { width, height, preview } = await post("picture", { image }, signal);
    [picture, $("photo").src, $("picture").hidden] = [{ image, sides: [width, height] }, preview, false];
    $("chosen").textContent = file.name;
    showError();
  } catch (error) {
    if (signal.aborted) return;
    $("chosen").textContent = `${file.name} cannot be used.`;
    showError(error.message);
  }
  showForm();
}

function request() {
  const sample = $("sample").checked;
  const body = { task: $("task").value, text: $("text").value, image: picture.image, sample };
  Object.assign(body, { answer: $("given").value.trim() || null, instruction: $("instruction").value.trim() || null });
  Object.assign(body, { rank_answers: $("rank_answers").checked, ask_why: $("ask_why").checked });
  body.rotate_choices = !$("rotating").hidden && $("rotate_choices").checked;
  Object.assign(body, sample ? { seed: Number($("seed").value), beams: 1 } : { beams: Number($("beams").value) || 1 });
  if ($("offering").hidden) return body;
  const choices = $("choices").value.split("\n").map((line) => line.trim()).filter(Boolean);
  return { ...body, choices, boxes: Object.fromEntries(boxes) };
}

function say({ answer, choice, explanation, confidence, probabilities, cut }, choices) {
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  $("result").replaceChildren();
  add($("result"), "p", "", choice ? `${choice} (${answer})` : answer || "(no answer)").id = "answer";
  add($("result"), "p", "", explanation ? `because ${explanation}` : "It gave no reason.").id = "explanation";
  add($("result"), "p", "note", `The model finds this answer ${percent(confidence)} likely.`).id = "confidence";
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
  if (!picture) return showError("Choose a picture first.");
  const [{ signal }, body] = [(asking = new AbortController()), request()];
  add($("result"), "p", "note", "Working...");
  add($("result"), "progress");
  try {
    const reply = await post("predict", body, signal);
    if (!signal.aborted) say(reply, body.choices);
  } catch (error) {
    if (signal.aborted) return;
    changed();
    showError(error.message);
  }
}

$("choose").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", () => {
  take($("file").files[0]);
  $("file").value = ""; // Or choosing the same file again would be no change.
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  take(event.dataTransfer.files[0]);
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
