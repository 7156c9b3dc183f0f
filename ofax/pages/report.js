"use strict";
const PAGE = 24;
const $ = (id) => document.getElementById(id);
const { rows, pictures } = JSON.parse($("data").textContent);
let matches = rows;
let start = 0;

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function line(card, label, text) {
  const paragraph = add(card, "p");
  add(paragraph, "b", "", `${label} `);
  paragraph.append(text);
}

function drawCard(row) {
  const card = add($("cards"), "article", `card ${row.verdict}`);
  const picture = add(card, "div", "picture");
  Object.assign(add(picture, "img"), { src: `data:image/webp;base64,${pictures[row.picture]}`, alt: "" });
  for (const [name, [x1, y1, x2, y2]] of Object.entries(row.boxes)) {
    const box = add(picture, "div", "box");
    const percent = (thousandths) => `${thousandths / 10}%`;
    Object.assign(box.style, { left: percent(x1), top: percent(y1), width: percent(x2 - x1), height: percent(y2 - y1) });
    add(box, "span", "", name);
  }
  add(card, "p", "note", `${row.task} ${row.id}: ${row.verdict}`);
  add(card, "p", "question", row.question);
  row.choices.forEach((choice, index) => add(card, "p", "note", row.task === "vcr" ? `answer${index}: ${choice}` : choice));
  line(card, "Model:", row.explanation ? `${row.answer} because ${row.explanation}` : row.answer);
  if (row.verdict !== "unlabelled") line(card, "Right answer:", row.gold.join(", "));
  row.references.forEach((reference) => line(card, "Reference:", reference));
}

function show(from) {
  start = from;
  $("cards").replaceChildren();
  matches.slice(start, start + PAGE).forEach(drawCard);
  const end = Math.min(start + PAGE, matches.length);
  $("count").textContent = matches.length ? `${start + 1} to ${end} of ${matches.length}` : "No example matches.";
  $("previous").disabled = start === 0;
  $("next").disabled = end === matches.length;
}

function texts(row) {
  row.texts ??= [row.id, row.question, row.answer, row.explanation, row.choices, row.gold, row.references].join("\n").toLowerCase();
  return row.texts;
}

function filter() {
  const [task, verdict, search] = [$("task").value, $("verdict").value, $("search").value.toLowerCase()];
  matches = rows.filter(
    (row) =>
      (!task || row.task === task) &&
      (!verdict || row.verdict === verdict) &&
      (!search || texts(row).includes(search)),
  );
  show(0);
}

for (const id of ["task", "verdict", "search"]) $(id).addEventListener("input", filter);
$("previous").addEventListener("click", () => show(start - PAGE));
$("next").addEventListener("click", () => show(start + PAGE));
filter();
