for (const item of document.querySelectorAll(".item")) {
  for (const option of item.querySelectorAll(".option")) if (!option.textContent.trim()) option.remove();
  if (!item.querySelector(".question").textContent.trim()) item.remove(); // The last page may be short.
  const [first, second] = item.querySelectorAll(".explanation");
  if (Math.random() < 0.5) first.before(second);
  // The first answer stands, because the explanations give the right one away.
  item.querySelector("button").addEventListener("click", (event) => {
    if (!item.querySelector(".option :checked")) return;
    item.querySelectorAll(".option input:not(:checked)").forEach((option) => (option.disabled = true));
    item.querySelector(".explanations").hidden = false;
    event.target.hidden = true;
  });
  item.addEventListener("change", () => {
    for (const explanation of [first, second]) {
      const faults = explanation.querySelector(".faults");
      faults.hidden = !explanation.querySelector("[value=weak_no]:checked, [value=no]:checked");
      if (faults.hidden) faults.querySelectorAll("input").forEach((box) => (box.checked = false));
      faults.querySelector("input").required = !faults.hidden && !faults.querySelector(":checked");
    }
  });
}
