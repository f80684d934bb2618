// What the Doctor's node shows: the verdict, and under it the report, whose text begins with the verdict too.
import { element } from "./dom.js";
import { isRunning } from "./runs.js";

export class Report {
  constructor() {
    this.verdict = element("div", { className: "verdict" }, "Press Run.");
    this.lines = element("textarea", { readOnly: true });
    this.root = element("div", { className: "sparsp-report" }, this.verdict, this.lines);
  }

  show({ status }) {
    const { phase, text, lines = [] } = status;
    Object.assign(this.verdict, { className: `verdict ${phase}`, textContent: text });
    const value = (isRunning(status) ? lines : [text, ...lines]).join("\n");
    if (value === this.lines.value) return;
    this.lines.value = value;
    this.lines.scrollTop = isRunning(status) ? this.lines.scrollHeight : 0;
  }
}
