const PAGE = 24;
const COLUMNS = [...document.querySelectorAll("select.column")].map((menu) => menu.id);
const CONTROLS = ["task", "verdict", "right", "said", "sort", "search", ...COLUMNS];
const nameOf = (id) => $(id).name || id;
const { rows, pictures } = JSON.parse($("data").textContent);
const all = (selector) => document.querySelectorAll(selector);
const plain = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();
let start = 0;

function drawCard(row) {
  const card = add($("cards"), "article", `card ${row.verdict.split(" ")[0]}`);
  if (row.picture !== null) {
    const picture = Object.assign(add(card, "button", "picture"), { title: "Enlarge" });
    Object.assign(add(picture, "img"), { src: pictures[row.picture], alt: `The picture of ${row.name}` });
    drawBoxes(picture, row);
  }
  add(add(card, "p", "note", `${row.name}: `), "b", "verdict", row.verdict);
  for (const [label, text] of row.lines) {
    const line = add(card, "p");
    add(line, "b", "", `${label} `);
    writePhrases(line, text, { "Model:": row.evidence, "Reference:": row.truth }[label], coloursOf(row));
  }
}

function texts(row) {
  return (row.texts ??= plain([`${row.name}: ${row.verdict}`, ...row.lines.flat()].join(" ")));
}

function matching() {
  const words = plain($("search").value).match(/\S+: \S+|\S+/g) ?? []; // A label stays with its value.
  const allows = (id, value) => ["", value].includes($(id).value);
  const matches = rows.filter(
    (row) =>
      ["task", "verdict", "right", "said"].every((id) => allows(id, row[id])) &&
      COLUMNS.every((id, place) => row.cells[place].some((value) => allows(id, value))) &&
      words.every((word) => texts(row).includes(word)),
  );
  const sign = { surest: -1, least: 1 }[$("sort").value];
  return sign ? matches.sort((one, other) => sign * (one.confidence - other.confidence)) : matches;
}

// The address holds the filters and the page, so Back, reloading and a shared link all keep them.
function show(from) {
  const matches = matching();
  start = from > 0 && from < matches.length ? from : 0;
  const end = Math.min(start + PAGE, matches.length);
  $("cards").replaceChildren();
  matches.slice(start, end).forEach(drawCard);
  all(".count").forEach((count) => (count.textContent = matches.length ? `${start + 1} to ${end} of ${matches.length}` : "No example matches."));
  all(".previous").forEach((button) => (button.disabled = start === 0));
  all(".next").forEach((button) => (button.disabled = end === matches.length));
  const state = [...CONTROLS.map((id) => [nameOf(id), $(id).value]), ["start", start]].filter(([, value]) => value);
  history.replaceState(null, "", state.length ? `#${new URLSearchParams(state)}` : location.href.split("#")[0]);
}

function restore() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const id of CONTROLS) {
    $(id).value = state.get(nameOf(id)) ?? "";
    if ($(id).selectedIndex === -1) $(id).value = ""; // The link is from another report.
  }
  show(Math.floor(state.get("start")));
}

function turn(pages, button) {
  show(start + pages * PAGE);
  if (!$("below").contains(button)) return;
  $("examples").scrollIntoView();
  $("cards").querySelector("button").focus({ preventScroll: true });
}

$("to-examples").addEventListener("click", (event) => {
  event.preventDefault(); // The address is the filters'.
  $("examples").scrollIntoView();
});
all("a.filtered").forEach((link) => link.addEventListener("click", () => setTimeout(() => $("examples").scrollIntoView())));
for (const id of CONTROLS) $(id).addEventListener("input", () => show(0));
all(".previous").forEach((button) => button.addEventListener("click", () => turn(-1, button)));
all(".next").forEach((button) => button.addEventListener("click", () => turn(1, button)));
for (const event of ["pageshow", "hashchange"]) addEventListener(event, restore);
