// Shows the examples that match the filter form. A select's name is a data attribute with a list of values.
const form = document.querySelector("#filter");
const examples = [...document.querySelectorAll(".example")];

function applyFilter() {
  const query = form.elements.query.value.trim().toLowerCase();
  const selects = [...form.querySelectorAll("select")].filter((select) => select.value);
  for (const example of examples) {
    const isSelected = selects.every(({ name, value }) => example.dataset[name].split(" ").includes(value));
    example.hidden = !isSelected || !example.textContent.toLowerCase().includes(query);
  }
  form.elements.count.value = `${examples.filter((example) => !example.hidden).length} of ${examples.length} shown`;
}

form.addEventListener("input", applyFilter);
form.addEventListener("submit", (event) => event.preventDefault());
// A browser restores the form's values before this event.
addEventListener("pageshow", applyFilter);
form.hidden = false;
