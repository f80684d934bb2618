// A cell for each block, which shows how far it is.
import { element } from "./dom.js";

const MEANINGS = { waiting: "waiting", sampled: "sampled, but not decoded", finished: "final" };

export class Strip {
  constructor(seek) {
    Object.assign(this, { seek, root: element("div", { className: "blocks" }) });
  }

  // Shows where the film's cuts are, and which blocks have a part of the range that is marked.
  mark({ cuts = [], fps, trimmed_blocks }, segments, [from, to]) {
    segments.forEach(({ start, stop }, index) => {
      const cell = this.root.children[index + trimmed_blocks];
      cell?.toggleAttribute("data-cut", cuts.includes(Math.round(start * fps)));
      cell?.toggleAttribute("data-marked", start < to && stop > from);
    });
  }

  // The first `final` blocks have their frames.
  show({ block_steps: blocks = [], steps }, final, previews) {
    const cells = this.root.children;
    while (cells.length > blocks.length) this.root.lastChild.remove();
    while (cells.length < blocks.length) {
      const block = cells.length;
      this.root.append(element("div", { onclick: () => this.seek(block) }));
    }
    blocks.forEach((done, block) => {
      const state = block < final ? "finished" : done === 0 ? "waiting" : done < steps ? "active" : "sampled";
      const label = state === "active" ? `${done}/${steps}` : "";
      const image = state === "finished" ? undefined : previews[block];
      const cell = cells[block];
      if (cell.image !== image) cell.style.backgroundImage = image ? `url(${JSON.stringify(image)})` : "";
      cell.image = image;
      if (cell.className === state && cell.textContent === label) return;
      const title = `Block ${block + 1}: ${MEANINGS[state] ?? `step ${label}`}`;
      Object.assign(cell, { className: state, textContent: label, title });
      if (block === final - 1) this.root.scrollLeft = cell.offsetLeft - this.root.clientWidth / 4;
    });
  }
}
