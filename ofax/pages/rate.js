"use strict";
const $ = (id) => document.getElementById(id);
const MEMORY = `rater of ${location.pathname}`;
let rater = location.hash.slice(1) || localStorage.getItem(MEMORY);
let assignment = null;

async function post(action, body) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(action, request).catch(() => {
    throw new Error("The server did not answer. Nothing is lost: try again in a moment.");
  });
  const reply = await response.json();
  if (reply.error) throw new Error(reply.error);
  return reply;
}

function option(text, index, answer) {
  const label = Object.assign(document.createElement("label"), { className: "tick" });
  const state = { checked: index === answer, disabled: answer !== null };
  label.append(Object.assign(document.createElement("input"), { type: "radio", name: "option", value: index, required: true, ...state }), ` ${text}`);
  return label;
}

function show(state) {
  $("count").textContent = `You have rated ${state.rated}.`;
  $("item").hidden = state.done;
  if (state.done) {
    $("done").textContent = state.code ? `Thank you. Your completion code is ${state.code}` : "There is nothing left to rate.";
    return;
  }
  assignment = state.assignment;
  $("photo").src = state.image;
  $("question").textContent = state.question;
  $("options").replaceChildren(...state.options.map((text, index) => option(text, index, state.answer)));
  $("answer").hidden = Boolean(state.explanations);
  $("ratings").hidden = !state.explanations;
  $("ratings").reset();
  showFaults();
  state.explanations?.forEach((text, place) => ($(`explanation${place}`).textContent = `because ${text}`));
  (state.explanations ? $("ratings") : $("task")).querySelector("input").focus({ preventScroll: !state.explanations });
  if (!state.explanations) scrollTo(0, 0);
}

function showFaults() {
  const given = new FormData($("ratings"));
  for (const place of [0, 1]) $(`faults${place}`).hidden = !["weak_no", "no"].includes(given.get(`verdict${place}`));
}

async function attempt(work) {
  $("error").textContent = "";
  try {
    show(await work());
  } catch (error) {
    $("error").textContent = error.message;
  }
}

$("task").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(() => post("answer", { rater, assignment, option: Number(new FormData($("task")).get("option")) }));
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
  attempt(() => post("rate", { rater, assignment, judgements, preferred }));
});

attempt(async () => {
  rater ||= (await post("join", {})).rater;
  const state = await post("next", { rater });
  localStorage.setItem(MEMORY, rater);
  // The address bar keeps the study's link, or passing it on would make two people one rater.
  history.replaceState(null, "", location.pathname);
  $("own").textContent = `${location.href}#${rater}`;
  return state;
});
