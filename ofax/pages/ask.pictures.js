// A named slot for each picture that the model takes.
const slots = []; // Each has its element, its name, its picture if any, and a way to stop opening one.

function addSlot() {
  const element = $("slots").appendChild($("slot").content.firstElementChild.cloneNode(true));
  const slot = { element, picture: null, opening: null, part: (selector) => element.querySelector(selector) };
  if (!slots.length) [slot.part("input").id, slot.part(".picture").id, slot.part("img").id] = ["file", "picture", "photo"];
  slots.push(slot);
  slot.part(".choose").addEventListener("click", () => slot.part("input").click());
  slot.part(".remove").addEventListener("click", () => {
    fill(slot, null);
    slot.part(".choose").focus();
  });
  slot.part("input").addEventListener("change", ({ target }) => {
    takeFiles([...target.files], slot);
    target.value = ""; // Or choosing the same file again would be no change.
  });
}

const slotsInUse = () => slots.slice(0, task().slots.length);

// Of the slots that may stay empty, one more than is filled is on offer.
function showSlots() {
  const { slots: names, needed } = task();
  while (slots.length < names.length) addSlot();
  const offered = Math.max(needed, slots.findLastIndex((slot) => slot.picture || slot.opening) + 2);
  slots.forEach((slot, place) => {
    const { element, part, picture, opening } = slot;
    slot.name = names[place];
    element.hidden = place >= Math.min(offered, names.length);
    part(".name").textContent = slot.name + (place < needed ? "" : " (optional)");
    part(".choose").textContent = picture ? "Change" : "Choose a file";
    part(".choose").ariaLabel = `Choose a file for ${slot.name}`;
    Object.assign(part(".remove"), { hidden: !picture, ariaLabel: `Remove ${slot.name}` });
    part(".chosen").textContent = opening ? "Opening..." : (picture?.name ?? "");
    part(".picture").hidden = !picture;
    part("img").alt = slot.name;
  });
  $("slots").classList.toggle("pair", needed > 1 && !task().takes_boxes);
  $("ask").disabled = slots.some((slot) => slot.opening);
}

// Boxes, and an answer to explain, belong to the pictures that they were given for.
function fill(slot, picture) {
  slot.opening?.abort();
  Object.assign(slot, { picture, opening: null });
  if (picture) slot.part("img").src = picture.preview;
  if (slot === slots[0]) boxes.clear();
  $("given").value = "";
  const error = $("error").textContent; // It may be of another file of the same drop.
  listBoxes();
  if (picture) showError(error);
}

// Files go to the slot that they were put on and those after it, or else to the empty ones.
function takeFiles(files, first) {
  if (!files.length) return;
  changed();
  const all = slotsInUse();
  const empty = all.filter((slot) => !slot.picture && !slot.opening);
  const wanted = first ? all.slice(all.indexOf(first)) : empty;
  const targets = wanted.length >= files.length ? wanted : all;
  if (files.length > all.length) return showError(`This model takes ${all.length} picture(s) at a time, and those are ${files.length}.`);
  files.forEach((file, place) => take(file, targets[place]));
}

function inBase64(file) {
  const most = $("slots").dataset.megabytes;
  if (!file.size) throw new Error("It is empty.");
  if (file.size > most * 2 ** 20) throw new Error(`It is over ${most} MB. Scale it down.`);
  return new Promise((onload, onerror) => {
    const reader = Object.assign(new FileReader(), { onload: () => onload(reader.result), onerror: () => onerror(reader.error) });
    reader.readAsDataURL(file);
  });
}

// The server decodes the file, so that we show, and draw on, just what the model will see.
async function take(file, slot) {
  slot.opening?.abort();
  const { signal } = (slot.opening = new AbortController());
  showSlots();
  try {
    const image = await inBase64(file);
    const { width, height, preview } = await post("picture", { image }, signal);
    if (!signal.aborted) fill(slot, { image, preview, sides: [width, height], name: file.name });
  } catch (error) {
    if (signal.aborted) return;
    slot.opening = null;
    showSlots();
    complain(error, `${file.name} cannot be used. `);
  }
}

// A blank slot before a filled one would move that picture into its place.
function mistakeInSlots() {
  const all = slotsInUse();
  const wanted = Math.max(task().needed, all.findLastIndex((slot) => slot.picture) + 1);
  const blank = all.slice(0, wanted).find((slot) => !slot.picture);
  if (!blank) return "";
  return all.length > 1 ? `Choose a file for "${blank.name}" first.` : "Choose a picture first.";
}

document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  if (task()) takeFiles([...event.dataTransfer.files], slots.find((slot) => slot.element.contains(event.target)));
});
