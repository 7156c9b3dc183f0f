const MEMORY = `rater of ${location.pathname}`;
// As Prolific, CloudResearch and others put it in the link.
const query = new URLSearchParams(location.search);
const participant = ["PROLIFIC_PID", "participantId", "workerId", "participant"].map((name) => query.get(name)).find((id) => id !== null) ?? null;
let rater = null;
let assignment = null;
let busy = false;
let shownAt = 0;
const DOUBLE_TAP_MS = 500;
const ASK_AGAIN_MS = 3000;

function only(part) {
  for (const id of ["welcome", "waiting", "again", "end", "item"]) $(id).hidden = id !== part;
}

function option(text, index, answer) {
  const label = Object.assign(document.createElement("label"), { className: "tick" });
  const state = { checked: index === answer, disabled: answer !== null };
  label.append(Object.assign(document.createElement("input"), { type: "radio", name: "option", value: index, required: true, ...state }), ` ${text}`);
  return label;
}

function showEnd({ code, back, excluded }) {
  const why = excluded ? "The researcher has ended your part in this study." : "There is nothing left to rate.";
  $("done").textContent = code ? "Thank you. Your completion code is" : `${why} If a site sent you here, return the task there.`;
  $("code").textContent = code ?? "";
  Object.assign($("back"), { hidden: !back, href: back });
  only("end");
  $("end").focus();
}

async function show(state) {
  $("going").hidden = state.done;
  $("count").textContent = `Item ${state.rated + 1} of at most ${state.total}`;
  Object.assign($("bar"), { max: state.total, value: state.rated });
  if (state.done) return showEnd(state);
  $("waiting").textContent = state.waiting ? "Others have the remaining items open. Please keep this page open: within about two minutes you get one, or the study ends." : "Loading...";
  if (state.waiting) {
    only("waiting");
    return setTimeout(() => attempt(() => send("next")), ASK_AGAIN_MS);
  }
  if (state.assignment !== assignment) {
    only("waiting"); // Nothing can be rated until its own picture is there.
    $("photo").removeAttribute("src");
    $("photo").src = state.image;
    await $("photo").decode().catch(() => {
      throw new Error("The picture did not load. Check your connection, and try again.");
    });
    assignment = state.assignment;
  }
  only("item");
  setSending(false);
  shownAt = performance.now();
  drawBoxes($("picture"), { boxes: state.boxes });
  $("question").textContent = state.question;
  $("options").replaceChildren(...state.options.map((text, index) => option(text, index, state.answer)));
  $("onward").hidden = Boolean(state.explanations);
  $("ratings").hidden = !state.explanations;
  $("ratings").reset();
  showFaults();
  state.explanations?.forEach((text, place) => ($(`explanation${place}`).textContent = `because ${text}`));
  (state.explanations ? $("ratings") : $("task")).querySelector("input").focus({ preventScroll: !state.explanations });
  if (!state.explanations) scrollTo(0, 0);
}

function showFaults() {
  const given = new FormData($("ratings"));
  for (const place of [0, 1]) {
    const faults = $(`faults${place}`);
    faults.hidden = !["weak_no", "no"].includes(given.get(`verdict${place}`));
    faults.querySelector("input").setCustomValidity(faults.hidden || given.has(`faults${place}`) ? "" : "Tick at least one.");
  }
}

// A change that was made while a form is on its way would be lost, so none can be made.
function setSending(on) {
  $("item").inert = on;
  for (const button of [$("onward"), $("send")]) button.textContent = on ? "Sending..." : button.dataset.label;
}

// A form that is on screen stays as it was filled in. Otherwise a button starts over.
async function attempt(work) {
  if (busy) return;
  busy = true;
  const focused = document.activeElement;
  showError();
  setSending(true);
  try {
    await work();
  } catch (error) {
    setSending(false);
    focused.focus();
    showError(error.message);
    if ($("item").hidden) {
      only("again");
      $("again").focus();
    }
  }
  busy = false;
}

const send = async (action, body) => show(await post(action, { rater, ...body }));

async function arrive() {
  only("waiting");
  const joined = await post("join", participant === null ? { rater: location.hash.slice(1) || localStorage.getItem(MEMORY) } : { participant });
  const started = rater !== null || joined.rated > 0;
  rater = joined.rater;
  if (participant === null) {
    localStorage.setItem(MEMORY, rater);
    // The address bar keeps the study's link, or passing it on would make two people one rater.
    history.replaceState(null, "", location.pathname);
    [$("own").textContent, $("elsewhere").hidden] = [`${location.href}#${rater}`, false];
  }
  if (started) return send("next");
  $("total").textContent = joined.total;
  only("welcome");
  $("start").focus({ preventScroll: true });
}

// The second half of a double tap would land on whatever has just taken the button's place.
let tapped = { at: -Infinity };
document.addEventListener(
  "click",
  (event) => {
    if (!event.detail) return; // The keyboard's, or one that a label passes on.
    const isNear = Math.hypot(event.screenX - tapped.x, event.screenY - tapped.y) < 24;
    if (isNear && tapped.at < shownAt && event.timeStamp - tapped.at < DOUBLE_TAP_MS) {
      event.preventDefault();
      event.stopPropagation();
    } else tapped = { at: event.timeStamp, x: event.screenX, y: event.screenY };
  },
  true,
);
$("start").addEventListener("click", () => attempt(() => send("next")));
$("again").addEventListener("click", () => attempt(arrive));
$("task").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(() => send("answer", { assignment, option: Number(new FormData($("task")).get("option")) }));
});
$("ratings").addEventListener("change", showFaults);
$("ratings").addEventListener("submit", (event) => {
  event.preventDefault();
  const given = new FormData($("ratings"));
  const judgements = [0, 1].map((place) => ({
    verdict: given.get(`verdict${place}`),
    shortcomings: $(`faults${place}`).hidden ? [] : given.getAll(`faults${place}`),
  }));
  const preferred = given.get("preferred") === "neither" ? null : Number(given.get("preferred"));
  attempt(() => send("rate", { assignment, judgements, preferred }));
});
addEventListener("hashchange", () => location.reload()); // A personal link, pasted into this tab.
attempt(arrive);
