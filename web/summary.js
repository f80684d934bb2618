// A card over the canvas for the latest prompt's runs whose nodes show nothing: stock ones, and those in subgraphs.
import { element } from "./dom.js";
import { nodeAt } from "./graphs.js";
import { Panel } from "./panel.js";
import { gain, showWorkers } from "./workers.js";

class Lines {
  constructor() {
    [this.text, this.workers, this.notes] = ["text", "workers", "notes"].map((className) => element("div", { className }));
    this.root = element("div", { className: "lines" }, this.text, this.workers, this.notes);
  }

  show({ status }) {
    const notes = (status.notes ?? []).filter((note) => !status.text.includes(note)).join("\n");
    const text = [status.text, gain(status)].filter(Boolean).join(". ").replace("..", ".");
    if (text !== this.text.textContent) this.text.textContent = text;
    if (notes !== this.notes.textContent) this.notes.textContent = notes;
    this.notes.hidden = !notes;
    this.text.classList.toggle("bad", status.phase === "failed");
    showWorkers(this.workers, status);
  }
}

export class Summary {
  // `inSight(id)` says whether a node shows its own run on the canvas just now.
  constructor(fileUrl, inSight) {
    Object.assign(this, { fileUrl, inSight, views: new Map(), closed: null, prompt: null });
    this.list = element("div");
    const close = element("button", { title: "Close", onclick: () => this.open(false) }, "×");
    const head = element("div", { className: "head" }, element("b", {}, "SparSP's latest run"), close);
    this.root = element("div", { className: "sparsp-summary", hidden: true }, head, this.list);
    this.button = element("button", { hidden: true, title: "What the cards did in the latest run" }, "Last run");
    this.button.onclick = () => this.open(this.root.hidden);
  }

  open(yes) {
    this.closed = yes ? null : this.prompt;
    this.root.hidden = !yes;
  }

  view({ node, stoppable, no_video }) {
    const plays = Boolean(stoppable && !no_video);
    if (this.views.get(node)?.plays !== plays) {
      const content = plays ? new Panel(this.fileUrl, () => {}) : new Lines();
      this.views.set(node, { plays, content, root: element("section", {}, element("b"), content.root) });
    }
    return this.views.get(node);
  }

  show(runs) {
    const inOrder = runs.filter(({ status }) => status.began).sort((a, b) => a.status.began - b.status.began);
    this.prompt = inOrder.at(-1)?.status.prompt_id;
    const shown = inOrder.filter(({ status }) => status.prompt_id === this.prompt && !this.inSight(status.node));
    const roots = shown.map((run) => {
      const { root, content } = this.view(run.status);
      root.firstChild.textContent = nodeAt(run.status.node)?.title ?? `Node ${run.status.node}`;
      content.show(run);
      return root;
    });
    for (const [node, { root, content }] of this.views) {
      if (roots.includes(root)) continue;
      content.player?.clear();
      this.views.delete(node);
    }
    for (const old of [...this.list.children]) if (!roots.includes(old)) old.remove();
    this.list.append(...roots.filter((root) => !root.parentNode)); // moving a video would stop it
    this.button.hidden = !roots.length;
    this.root.hidden = !roots.length || this.closed === this.prompt;
  }
}
