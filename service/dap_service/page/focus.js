// Keeps the keyboard focus in the view when rendering removes or hides the focused element.

const FOCUSABLE_SELECTOR = "a[href], button, input, summary, textarea";

let lastFocus = null;

const getView = () => document.querySelector("main > section:not([hidden])");
const getName = (element) => element.ariaLabel ?? element.textContent;
const listControls = () =>
  [...(getView()?.querySelectorAll(FOCUSABLE_SELECTOR) ?? [])].filter((element) => element.checkVisibility());

addEventListener("focusin", ({ target }) => {
  if (!target.closest("dialog")) lastFocus = { element: target, index: listControls().indexOf(target), hash: location.hash };
});

/** Focus the control of the same name, else the one at the same index, else the view's heading. */
function restoreFocus() {
  if (!lastFocus || lastFocus.element.checkVisibility() || document.querySelector("dialog")) return;
  const controls = lastFocus.hash === location.hash ? listControls() : [];
  const replacement = controls.find((element) => getName(element) === getName(lastFocus.element));
  (replacement ?? controls[lastFocus.index] ?? getView()?.querySelector("h2"))?.focus({ preventScroll: true });
}

new MutationObserver(restoreFocus).observe(document.body, { subtree: true, childList: true, attributeFilter: ["hidden"] });
