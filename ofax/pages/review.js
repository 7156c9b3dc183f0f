// One row at a time. The next is asked for only once the server has the decision on disk.
const reviewer = String(Math.random());
const skipped = new Set();
const trail = JSON.parse(sessionStorage.getItem("trail") ?? "[]"); // The rows that Back leads to.
let drafts = new Map(); // Each answer's reason and boxes, so that no reason passes to another answer.
let answerShown = "";
let busy = false;

const sameText = (one, other) => one.trim().toLowerCase() === other.trim().toLowerCase();
const answer = () => (view.choices.length ? ($("options").querySelector(":checked")?.value ?? "") : $("typed").value);

function decision() {
  if (view.blind) return { answer: answer() };
  return { answer: answer(), reason: $("reason").value, evidence: marks.length || $("nothing").checked ? evidence() : null };
}

function showChanges() {
  const is = (proposal) => proposal && JSON.stringify(decision()) === JSON.stringify({ answer: proposal.answer, reason: proposal.reason, evidence: proposal.evidence });
  $("save").textContent = view.blind ? "Save my answer" : is(view.label) ? "Keep the label" : is(view.model) ? "Accept" : "Save";
  $("accept").hidden = view.blind || !view.model || sameText(answer(), view.model.answer);
}

function takeUpAnswer() {
  const key = answer().trim().toLowerCase();
  const own = [view.decided, view.label, view.model].filter((each) => each?.reason && sameText(each.answer, answer()));
  if (answerShown) drafts.set(answerShown, decision());
  const { reason = "", evidence = null } = drafts.get(key) ?? own[0] ?? {};
  answerShown = key;
  $("reason").value = reason;
  setEvidence(evidence);
  showChanges();
}

function showProposal(who, { answer, reason, evidence }, remark = "") {
  const line = add($("proposals"), "p");
  add(line, "b", "", `${who}: `);
  const colours = coloursOf({ boxes: view.boxes, evidence: evidence ?? {} });
  writePhrases(line, reason ? `${answer} because ${reason}` : answer, evidence ?? {}, colours);
  add(line, "span", "note", remark && ` (${remark})`);
}

function remarkOn({ guess, cut, unfamiliar, confidence }) {
  if (guess) return "a guess";
  if (cut) return "cut off";
  return unfamiliar ?? (confidence === null ? "" : `${Math.floor(100 * confidence)}% sure`);
}

function showProposals() {
  $("proposals").replaceChildren();
  $("guess").hidden = !view.model?.guess;
  if (view.blind) return;
  const { model, label, decided } = view;
  showProposal("Model", model, remarkOn(model));
  if (label) showProposal("Label", label);
  if (decided) showProposal("Saved", decided);
}

function showAnswers() {
  const first = view.blind ? "" : (view.decided ?? view.label ?? view.model).answer;
  const offered = new Set([...view.choices, view.label?.answer, view.decided?.answer].filter(Boolean));
  $("choices").hidden = !view.choices.length;
  $("typing").hidden = view.choices.length > 0;
  $("typed").value = first;
  $("options").replaceChildren();
  [...offered].forEach((choice, place) => {
    const label = add($("options"), "label", "tick inline");
    Object.assign(add(label, "input"), { type: "radio", name: "answer", value: choice, checked: choice === first });
    label.append(` ${choice} `);
    if (place < 9) add(label, "kbd", "keys", place + 1);
  });
}

async function showRow() {
  const [first, ...others] = view.pictures;
  $("picture").hidden = $("pointing").hidden = !first;
  if (first) {
    $("photo").src = first.preview;
    await $("photo").decode();
    $("picture").style.maxWidth = `${(75 * first.width) / first.height}vh`;
  }
  $("others").replaceChildren();
  others.forEach(({ preview }, place) => Object.assign(add(add($("others"), "button", "picture"), "img"), { src: preview, alt: `Picture ${place + 2}` }));
  $("name").textContent = view.name;
  Object.assign($("context"), { textContent: view.context, hidden: !view.context });
  $("question").textContent = view.question;
  $("blind").hidden = !view.blind;
  $("explaining").hidden = view.blind;
  drafts = new Map();
  answerShown = "";
  showProposals();
  showAnswers();
  takeUpAnswer();
}

async function show(sent) {
  view = sent;
  const isOpen = Boolean(view.question);
  if (isOpen) await showRow();
  if ($("unlock")) $("unlock").hidden = true;
  $("going").hidden = $("actions").hidden = false;
  $("count").textContent = `${view.left.toLocaleString("en")} of ${view.total.toLocaleString("en")} left`;
  Object.assign($("bar"), { max: view.total, value: view.total - view.left });
  $("row").hidden = $("save").hidden = !isOpen;
  Object.assign($("problem"), { textContent: view.problem ?? "", hidden: !view.problem });
  const ending = view.left ? "Only the rows that you skipped are left." : "Every row is decided.";
  Object.assign($("end"), { textContent: `${ending} The decisions are in ${view.out}.`, hidden: Boolean(view.key) });
  Object.assign($("skip"), { hidden: !view.key, textContent: view.decided ? "Leave as saved" : "Skip" });
  if (!isOpen) $("accept").hidden = true;
  $("again").hidden = Boolean(view.key) || !view.left;
  $("back").disabled = !trail.length;
  sessionStorage.setItem("trail", JSON.stringify(trail));
  document.activeElement.blur();
  scrollTo(0, 0);
}

// While a request is under way nothing can be changed, so nothing that is typed gets lost.
async function attempt(work) {
  if (busy) return;
  busy = $("row").inert = $("actions").inert = true;
  showError();
  try {
    await work();
  } catch (error) {
    if (error.status === 401) askForKey();
    else showError(error.message.replace(/^./, (first) => first.toUpperCase()));
  }
  busy = $("row").inert = $("actions").inert = false;
  if (view.blind && !view.choices.length) $("typed").focus({ preventScroll: true });
}

const next = async () => show(await post("next", { reviewer, skipped: [...skipped] }));

function leaveRow() {
  if (trail.at(-1) !== view.key) trail.push(view.key);
  return next();
}

async function save() {
  const { key, revision, blind } = view;
  try {
    await post("decide", { key, revision, decision: decision() });
  } catch (error) {
    if (error.status !== 409) throw error;
    return showConflict(await post("show", { key }), error);
  }
  return blind ? show(await post("show", { key })) : leaveRow();
}

// The other decision comes into sight, and the form keeps this one.
async function showConflict(fresh, error) {
  if (view.blind) await show(fresh);
  else view = fresh;
  showProposals();
  throw new Error(`${error.message} Send yours again to replace that decision, or skip to keep it.`);
}

// It only fills in the form, since the reason that comes with it has to be seen.
function takeModelsAnswer() {
  $("typed").value = view.model.answer;
  $("options").querySelectorAll("input").forEach((input) => (input.checked = input.value === view.model.answer));
  takeUpAnswer();
  $("accept").blur();
}

function skip() {
  skipped.add(view.key);
  return leaveRow();
}

async function back() {
  const earlier = await post("show", { key: trail.at(-1) });
  skipped.delete(trail.pop());
  await show(earlier);
}

function press(id) {
  if (!$(id).closest("[hidden]")) $(id).click();
}

function onKey(event) {
  const { key, target } = event;
  if (busy || event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.closest("#unlock, dialog") || (key === "Enter" && target.closest("button"))) return;
  const isTyping = target.matches("textarea, input:not([type=radio], [type=checkbox])");
  const anywhere = { enter: () => press("save"), escape: () => target.blur() };
  const outsideFields = {
    m: () => press("accept"),
    s: () => press("skip"),
    b: () => press("back"),
    n: () => press("numbers"),
    e: () => $("reason").focus(),
    delete: () => marks.length && removeMark(marks.at(-1)),
  };
  const pick = () => (view.choices?.length ? $("options").querySelectorAll("input")[key - 1]?.click() : $("typed").select());
  const action = anywhere[key.toLowerCase()] ?? (isTyping ? null : /^[1-9]$/.test(key) ? pick : outsideFields[key.toLowerCase()]);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action(); // A key that is held down must not accept rows unseen.
}

for (const [id, work] of Object.entries({ save, skip, back })) {
  $(id).addEventListener("click", ({ detail }) => detail < 2 && attempt(work)); // Nor must a double click.
}
$("again").addEventListener("click", () => {
  skipped.clear();
  attempt(next);
});
for (const id of ["options", "typed"]) $(id).addEventListener("input", takeUpAnswer);
$("accept").addEventListener("click", takeModelsAnswer);
$("reason").addEventListener("input", () => ($("nothing").checked = false)); // That was said of another reason.
$("form").addEventListener("input", () => {
  showError();
  showChanges();
});
$("form").addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("keydown", onKey);
$("unlock")?.addEventListener("submit", (event) => {
  event.preventDefault();
  if (view.key) $("unlock").hidden = true; // Only the key has changed, and the form stays.
  else attempt(next);
});
if (!$("unlock")) attempt(next);
