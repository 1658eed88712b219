// xterm.js writes style attributes and <style> elements, which the content security policy refuses.
// Importing this file diverts both to the CSS object model, which only our scripts can reach.

HTMLSpanElement.prototype.setAttribute = function (name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
};

/** Has as much of a <style> element as xterm.js uses. */
function styleStandIn(): HTMLElement {
  const [sheet, element] = [new CSSStyleSheet(), document.createElement("template")];
  document.adoptedStyleSheets.push(sheet);
  element.remove = () => {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((other) => other !== sheet);
  };
  return Object.defineProperty(element, "textContent", { set: (css) => sheet.replaceSync(css) });
}

const createElement = document.createElement.bind(document);
document.createElement = (tag: string) => (tag === "style" ? styleStandIn() : createElement(tag));
