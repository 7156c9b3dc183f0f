// The form, as the server describes it for its model, and the answer. Only what is in sight is sent.
let tasks = [];
let asking = new AbortController();
const task = () => tasks.find((each) => each.name === $("task").value);
const inSight = (id) => ($(id).closest("[hidden]") ? "" : $(id).value.trim());

// An answer belongs to what was asked. Any change removes it, or the one that is on its way.
function changed() {
  asking.abort();
  $("result").replaceChildren();
  showError();
}

function complain(error, lead = "") {
  if (error.status !== 401) return showError(lead + error.message.replace(/^The request: (.)/, (_, first) => first.toUpperCase()));
  askForKey();
}

// The fixed question that is picked, if one is.
function picked() {
  return task().questions[$("questions").querySelector(":checked")?.value];
}

function choices() {
  return inSight("choices").split("\n").map((line) => line.trim()).filter(Boolean);
}

function listQuestions() {
  const { questions, usual } = task();
  $("known").hidden = !questions.length;
  $("questions").replaceChildren();
  [...questions, { question: "Another, which the model was not trained on", choices: [] }].forEach((each, place) => {
    const label = add($("questions"), "label", "tick");
    Object.assign(add(label, "input"), { type: "radio", name: "question", value: place, checked: place === 0 });
    label.append(` ${each.question} `);
    add(label, "span", "note", each.choices.join(" / "));
  });
  $("choices").value = questions.length ? "" : usual.choices.join("\n");
}

function showForm() {
  const { name, caution, context, takes_choices } = task();
  const known = picked();
  Object.assign($("caution"), { textContent: caution, hidden: !caution });
  $("reading").hidden = !context;
  $("typing").hidden = Boolean(known);
  $("asking").textContent = name === "esnlive" ? "A statement about the picture" : "Question";
  $("offering").hidden = known ? known.choices.length > 0 || !known.has_choices : !takes_choices;
  $("offered").textContent = name === "vcr" ? "Four choices, one on each line" : "Choices, if any, one on each line";
  $("rotating").hidden = !takes_choices || !$("rank_answers").checked;
  $("seeding").hidden = !$("sample").checked;
  $("searching").hidden = $("sample").checked;
  showSlots();
  showBoxes();
}

// The browser's own check gives up silently on a field that is out of sight.
function mistake() {
  if (mistakeInSlots()) return mistakeInSlots();
  const field = [...$("form").elements].find((each) => !each.closest("[hidden]") && !each.checkValidity());
  field?.focus();
  if (field === $("text") || !(picked() || inSight("text"))) return "Type a question first.";
  if (field) return `${field.ariaLabel}: ${field.validationMessage}`;
  if (task().name === "vcr" && choices().length !== 4) return "Give four choices, one on each line.";
  const offered = choices().length ? choices() : (picked()?.choices ?? []);
  const bare = (text) => text.toLowerCase().replace(/\.$/, "");
  if (inSight("given") && offered.length && !offered.map(bare).includes(bare(inSight("given")))) {
    return `The answer to explain must be one of the choices: ${offered.join(" / ")}`;
  }
  return mistakeInBoxes();
}

function request() {
  const sample = $("sample").checked;
  return {
    task: task().name,
    question: picked()?.question ?? inSight("text"),
    image: slotsInUse().flatMap(({ picture }) => (picture ? [picture.image] : [])),
    context: inSight("context") || null,
    choices: choices(),
    boxes: $("pointing").hidden ? {} : Object.fromEntries(boxes),
    given_answer: inSight("given") || null,
    instruction: inSight("instruction") || null,
    rank_answers: $("rank_answers").checked,
    rotate_choices: !$("rotating").hidden && $("rotate_choices").checked,
    ask_why: $("ask_why").checked,
    sample,
    ...(sample ? { seed: Number($("seed").value), beams: 1 } : { beams: Number($("beams").value) || 1 }),
  };
}

function say({ answer, choice, explanation, evidence = {}, broken_boxes, confidence, probabilities, cut, context_cut, needs_review, unfamiliar, ignored }, asked) {
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  const inWords = (name) => (asked.task === "vcr" && /^answer\d$/.test(name) ? asked.choices[name.at(-1)] : name);
  $("result").replaceChildren();
  if (needs_review) {
    const why = unfamiliar ?? "The model is not sure enough, so a person should check this.";
    add($("result"), "p", "learnt caution", `Needs review. ${why}`).id = "review";
  }
  add($("result"), "p", "", choice || answer || "(no answer)").id = "answer";
  const reason = Object.assign(add($("result"), "p"), { id: "explanation" });
  writePhrases(reason, explanation ? `because ${explanation}` : "It gave no reason.", evidence, coloursOf(boxesInSight(evidence)));
  showEvidence(evidence);
  if (broken_boxes) add($("result"), "p", "note", `${broken_boxes} of its boxes could not be read.`);
  if (asked.given_answer) add($("result"), "p", "note caution", "You gave this answer. The model only explained it.").id = "was-given";
  if (confidence !== undefined && !unfamiliar) add($("result"), "p", "note", `The model finds this answer ${percent(confidence)} likely.`).id = "confidence";
  const unread = (ignored ?? []).filter((name) => asked[name]?.length);
  if (unread.length) add($("result"), "p", "note caution", `As in its training, the model was not shown the ${unread.join(" or the ")}.`);
  if (context_cut) add($("result"), "p", "note", "The context was too long, so the model read only its start.");
  if (cut) add($("result"), "p", "note", "The reply was cut off at the server's limit on its length.");
  const list = add($("result"), "dl");
  Object.entries(unfamiliar ? {} : (probabilities ?? {})).forEach(([name, share]) => {
    add(list, "dt", "", percent(share));
    add(list, "dd", "", inWords(name));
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
    complain(error);
  }
}

function restoreSettings() {
  const moved = [...$("how").querySelectorAll("input")].filter((input) =>
    input.type === "checkbox" ? input.checked !== input.defaultChecked : input.value !== input.defaultValue,
  );
  if ($("how").open || !moved.length) return;
  for (const input of moved) Object.assign(input, input.type === "checkbox" ? { checked: input.defaultChecked } : { value: input.defaultValue });
  changed();
  showForm();
}

async function start(event) {
  event?.preventDefault();
  showError();
  try {
    const form = await post("form", {});
    if ($("unlock")) $("unlock").hidden = true;
    if (tasks.length) return; // Only the key has changed.
    tasks = form.tasks;
  } catch (error) {
    return event?.type === "input" || complain(error); // A key that is being typed is not yet wrong.
  }
  tasks.forEach(({ name }) => add($("task"), "option", "", name));
  $("tasks").hidden = tasks.length === 1;
  $("everything").hidden = false;
  listQuestions();
  showForm();
}

$("task").addEventListener("input", listQuestions);
$("how").addEventListener("toggle", restoreSettings);
$("form").addEventListener("input", () => {
  changed();
  showForm();
});
$("form").addEventListener("submit", ask);
for (const kind of ["input", "submit"]) $("unlock")?.addEventListener(kind, start);
if (!$("unlock")) start();
