for (const said of document.querySelectorAll(".said")) {
  const marks = JSON.parse(said.parentElement.querySelector(".picture").dataset.boxes);
  const text = said.textContent;
  said.replaceChildren();
  writePhrases(said, text, marks.evidence, coloursOf(marks));
}
