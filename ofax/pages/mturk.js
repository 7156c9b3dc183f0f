"use strict";
for (const item of document.querySelectorAll(".item")) {
  for (const option of item.querySelectorAll(".option")) if (!option.textContent.trim()) option.remove();
  if (!item.querySelector(".question").textContent.trim()) item.remove(); // The last page may be short.
  const [first, second] = item.querySelectorAll(".explanation");
  if (Math.random() < 0.5) first.before(second);
  item.addEventListener("change", () => {
    item.querySelector(".explanations").hidden = !item.querySelector(".option :checked");
    for (const explanation of [first, second]) {
      const faults = explanation.querySelector(".faults");
      faults.hidden = !explanation.querySelector("[value=weak_no]:checked, [value=no]:checked");
      if (faults.hidden) faults.querySelectorAll("input").forEach((box) => (box.checked = false));
      faults.querySelector("input").required = !faults.hidden && !faults.querySelector(":checked");
    }
  });
}
