// What a narrow screen needs beyond site.css.

// A table that does not fit becomes a list of its rows, with the column's name beside each cell.
for (const table of document.querySelectorAll("article table.table")) {
  const names = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
  for (const cell of table.querySelectorAll("td")) {
    cell.dataset.column = names[cell.cellIndex] ?? "";
    if (cell.textContent.length > 40) cell.style.minWidth = "9em"; // A sentence needs a few words a line.
  }
  let width;
  new ResizeObserver(() => {
    const frame = table.parentElement;
    if (width === frame.clientWidth) return; // Only its height has changed.
    width = frame.clientWidth;
    requestAnimationFrame(() => {
      table.classList.remove("stacked");
      table.classList.toggle("stacked", frame.scrollWidth > frame.clientWidth + 1);
    });
  }).observe(table.parentElement);
}

// A picture is fitted to the screen, and this button shows it at its full size.
for (const picture of document.querySelectorAll("img.picture, .text_html > img")) {
  const frame = Object.assign(document.createElement("div"), { className: "picture-frame" });
  const button = Object.assign(document.createElement("button"), { className: "enlarge" });
  button.textContent = "Enlarge the picture";
  picture.replaceWith(frame, button);
  frame.append(picture);
  button.onclick = picture.onclick = () => {
    const isLarge = frame.classList.toggle("enlarged");
    button.textContent = isLarge ? "Fit the picture to the screen" : "Enlarge the picture";
  };
}
