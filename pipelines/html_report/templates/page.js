// Without this script the page shows every program, one below the other.
const programs = [...document.querySelectorAll(".program")];
const tabs = [...document.querySelectorAll(".tabs .tab")];
const copy = document.querySelector(".copy");

function show(chosen) {
  programs.forEach((program, n) => (program.hidden = n !== chosen));
  tabs.forEach((tab, n) => tab.setAttribute("aria-pressed", n === chosen));
  copy.textContent = "Copy";
}

tabs.forEach((tab, n) => tab.addEventListener("click", () => show(n)));
copy.addEventListener("click", async () => {
  const code = document.querySelector(".program:not([hidden]) code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    copy.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code);
    copy.textContent = "Selected";
  }
});
document.documentElement.classList.add("scripted");
show(0);
