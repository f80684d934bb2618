// What a sampler node shows: the player, the blocks, the numbers and the buttons.
import { element } from "./dom.js";
import { Player } from "./player.js";

const RUNNING = ["starting", "sampling", "decoding"];
const SHARES = ["compute", "transfer", "wait"];

function clock(seconds) {
  const whole = Math.round(seconds);
  return `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

function workerRow(worker) {
  const total = SHARES.reduce((sum, name) => sum + worker[`${name}_s`], 0) || 1;
  const percent = (name) => Math.round((100 * worker[`${name}_s`]) / total);
  const parts = SHARES.map((name) => element("i", { className: name, style: `width: ${percent(name)}%` }));
  const label = `${worker.device}  ${(worker.peak_bytes / 1e9).toFixed(1)} GB`;
  const shares = SHARES.map((name) => `${name} ${percent(name)}%`).join("  ");
  return element("div", {}, element("span", {}, label), element("span", { className: "bar" }, ...parts), shares);
}

export class Panel {
  // `server` has fileUrl(file), stop(status) and resume(status).
  constructor(server) {
    this.server = server;
    this.player = new Player((error) => this.fallBack(error));
    this.timeline = element("div", { className: "blocks" });
    this.text = element("div", { className: "text" }, "The video appears here, block by block.");
    this.numbers = element("span", { className: "numbers" });
    this.workers = element("div", { className: "workers" });
    this.stop = this.button("Stop and keep", "End now, with the finished blocks as the result", "stop");
    this.resume = this.button("Resume", "Queue the same job again, to go on where it ended", "resume");
    const loop = element("input", { type: "checkbox", checked: true });
    loop.onchange = () => (this.player.loop = loop.checked);
    const row = element("div", { className: "row" }, this.numbers, element("label", {}, loop, "loop"));
    row.append(this.stop, this.resume);
    this.root = element("div", { className: "sparsp" }, this.player.video, this.timeline, this.text, row, this.workers);
    this.root.onpointerdown = (event) => event.stopPropagation(); // or the Vue renderer starts to drag the node
    this.status = null;
  }

  button(label, title, action) {
    const button = element("button", { title, hidden: true }, label);
    button.onclick = async () => {
      button.disabled = true;
      await this.server[action](this.status).catch((error) => (this.text.textContent = error.message));
      button.disabled = false;
    };
    return button;
  }

  show(status) {
    if (status.prompt_id !== this.status?.prompt_id) {
      this.player.clear();
      this.timeline.replaceChildren();
      this.starts = [];
    }
    this.status = status;
    const running = RUNNING.includes(status.phase);
    this.text.textContent = this.text.title = status.text;
    this.stop.hidden = status.phase !== "sampling";
    this.resume.hidden = running || status.phase === "done";
    const left = running && status.seconds_left !== undefined && `${clock(status.seconds_left)} left`;
    const rate = status.frames_per_second && `${status.frames_per_second.toFixed(1)} frames/s`;
    this.numbers.textContent = [left, rate].filter(Boolean).join(", ");
    this.workers.replaceChildren(...(status.workers ?? []).map(workerRow));
    this.showSteps(status.block_steps ?? [], status.steps);
    if (!running) this.player.finish(status.videos?.[0] && this.server.fileUrl(status.videos[0]));
  }

  showSteps(blocks, steps) {
    const cells = this.timeline.children;
    while (cells.length < blocks.length) {
      const block = cells.length;
      const seek = () => block < this.starts.length && this.player.seek(this.starts[block]);
      this.timeline.append(element("div", { onclick: seek }));
    }
    blocks.forEach((done, block) => {
      const state = done === 0 ? "waiting" : done < steps ? "active" : "finished";
      const label = state === "active" ? `${done}/${steps}` : "";
      const cell = cells[block];
      if (cell.className === state && cell.textContent === label) return;
      Object.assign(cell, { className: state, textContent: label, title: `Block ${block + 1}: ${label || state}` });
      if (state !== "finished") return;
      cell.style.backgroundImage = "";
      this.timeline.scrollLeft = cell.offsetLeft - this.timeline.clientWidth / 4;
    });
  }

  preview({ block, image }) {
    const cell = this.timeline.children[block];
    if (cell && cell.className !== "finished") cell.style.backgroundImage = `url(${JSON.stringify(image)})`;
  }

  block({ batch, index, first_frame: first, frames, file }) {
    if (batch !== 0 || index !== this.starts.length) return;
    const fps = this.status.fps;
    this.starts.push(first / fps);
    this.player.add({ url: this.server.fileUrl(file), start: first / fps, stop: (first + frames) / fps });
  }

  // A result that came with no blocks, such as one from ComfyUI's cache.
  result(file) {
    const url = this.server.fileUrl(file);
    if (url !== this.player.file) this.player.playFile(url);
  }

  fallBack(error) {
    if (this.player.file) return this.player.playFile(this.player.file);
    this.player.clear();
    this.text.textContent = `The live player stopped: ${error.message}. The run goes on.`;
  }
}
