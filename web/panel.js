// What a sampler node shows: the player, the blocks, the numbers and the buttons.
import { element } from "./dom.js";
import { Player } from "./player.js";
import { Redo } from "./redo.js";
import { isRunning } from "./runs.js";
import { Strip } from "./strip.js";
import { gain, showWorkers } from "./workers.js";

function clock(seconds) {
  const whole = Math.max(1, Math.round(seconds));
  return `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

function headline({ status, queued, offline }) {
  if (offline) return "The connection to ComfyUI is lost. Waiting for it to come back.";
  return queued && !isRunning(status) ? "Queued. This is the run before." : status.text;
}

export class Panel {
  // `fileUrl(file)` is a file's address, and `saveLoop(on)` is called when the user changes that setting.
  constructor(fileUrl, saveLoop) {
    Object.assign(this, { fileUrl, run: null, busy: false, complaint: null, stopped: null });
    this.badge = element("div", { className: "badge", hidden: true, title: "A guess at frames that are not final" }, "DRAFT");
    this.player = new Player(
      (error) => this.complain(`The player stopped: ${error.message}.`),
      () => this.mark(),
    );
    this.strip = new Strip((block) => this.seek(block));
    this.text = element("div", { className: "text" }, "Press Run. A draft plays here first, and then the video.");
    this.notes = element("div", { className: "notes", hidden: true });
    this.numbers = element("span", { className: "numbers" });
    this.workers = element("div", { className: "workers" });
    this.item = element("select", { hidden: true, title: "The batch's videos", onchange: () => this.replay() });
    this.stop = this.button("Stop and keep", "End now, and keep what there is", async (run) => {
      const { phase } = run.status;
      await run.stop();
      this.stopped = phase;
    });
    this.resume = this.button("Resume", "Queue the same job again, to go on where it ended", (run) => run.resume());
    this.mute = element("button", { hidden: true, title: "Drafts are silent" }, "Unmute");
    this.mute.onclick = () => (this.player.video.muted = !this.player.video.muted);
    this.looping = element("input", { type: "checkbox", checked: true });
    this.looping.onchange = () => saveLoop((this.loop = this.looping.checked));
    const loop = element("label", {}, this.looping, "loop");
    const row = element("div", { className: "row" }, this.stop, this.resume, this.item, this.mute, loop, this.numbers);
    this.redo = new Redo(
      () => this.player.time,
      () => this.showVideo(),
      (...how) => this.button(...how),
    );
    const screen = element("div", { className: "screen" }, this.player.video, this.badge);
    this.root = element("div", { className: "sparsp" }, screen, this.strip.root, this.redo.root, row, this.text, this.notes, this.workers);
    this.root.onpointerdown = (event) => event.stopPropagation(); // or the Vue renderer starts to drag the node
  }

  set loop(on) {
    this.player.loop = this.looping.checked = on;
  }

  button(label, title, act) {
    const button = element("button", { title, hidden: true }, label);
    button.onclick = async ({ detail: clicks }) => {
      if (this.busy || clicks > 1) return; // by a double click's second, the other button may be in this place
      Object.assign(this, { busy: true, complaint: null });
      this.show(this.run);
      await act(this.run).catch((error) => this.complain(error.message));
      this.busy = false;
      this.show(this.run);
    };
    return button;
  }

  // It stays until the run's phase changes.
  complain(text) {
    this.complaint = { text, phase: this.run.status.phase };
    this.showText();
  }

  show(run) {
    if (run !== this.run) {
      Object.assign(this, { run, complaint: null, stopped: null });
      this.player.clear();
    }
    const { status } = run;
    const running = isRunning(status);
    this.stop.hidden = run.offline || !["sampling", "decoding"].includes(status.phase);
    this.stop.disabled = this.busy || this.stopped === status.phase;
    this.resume.hidden = run.queued || !["stopped", "cancelled", "failed"].includes(status.phase);
    this.resume.disabled = this.busy;
    this.mute.hidden = !status.sound;
    const left = !this.stop.hidden && `${clock(status.seconds_left)} left`;
    const rate = status.frames_per_second && `${status.frames_per_second.toFixed(1)} frames/s`;
    this.numbers.textContent = running || status.phase === "done" ? [left, rate, gain(status)].filter(Boolean).join(", ") : "";
    showWorkers(this.workers, status);
    this.showText();
    this.showItems(status.batch_size ?? status.videos?.length ?? 0);
    this.showVideo();
  }

  showText() {
    const { status } = this.run;
    const stopping = this.stopped === status.phase && "Stopping";
    const complaint = this.complaint?.phase === status.phase && this.complaint.text;
    const text = complaint || stopping || headline(this.run);
    const notes = (status.report?.notes ?? status.notes ?? []).join("\n");
    // The same text again would undo what the user has selected in it.
    if (text !== this.text.textContent) Object.assign(this.text, { textContent: text, title: text });
    if (notes !== this.notes.textContent) Object.assign(this.notes, { textContent: notes, title: notes, hidden: !notes });
    this.text.classList.toggle("bad", Boolean(complaint) || ["failed", "refused"].includes(status.phase));
  }

  showItems(count) {
    if (count === this.item.length) return;
    this.item.replaceChildren(...Array.from({ length: count }, (_, i) => new Option(`Video ${i + 1} of ${count}`, i)));
    this.item.hidden = count < 2;
  }

  replay() {
    this.player.clear();
    this.showVideo();
  }

  showVideo() {
    const { status, blocks, drafts, previews } = this.run;
    const item = Number(this.item.value);
    const segments = [];
    for (let part, i = 0; (part = blocks[item]?.[i] ?? drafts[item]?.[i]); i++) {
      const [start, stop] = [part.first_frame / status.fps, (part.first_frame + part.frames) / status.fps];
      segments.push({ url: this.fileUrl(part.file), start, stop, draft: "steps" in part });
    }
    const final = segments.filter(({ draft }) => !draft).length;
    this.segments = segments;
    this.strip.show(status, final && final + status.trimmed_blocks, previews);
    this.redo.show(this.run, item, this.busy);
    this.strip.mark(status, segments, this.redo.root.hidden ? [] : this.redo.range);
    // After Cancel or an error, the saved video lacks the drafts that can still be played.
    const file = isRunning(status) ? null : (status.with_drafts?.[item] ?? (final === segments.length && status.videos?.[item]));
    this.player.play(segments, file ? this.fileUrl(file) : null);
    this.mark();
  }

  mark() {
    const playing = this.segments?.findLast(({ start }) => start <= this.player.time);
    this.badge.hidden = !playing?.draft;
    const label = this.player.video.muted ? "Unmute" : "Mute";
    if (label !== this.mute.textContent) this.mute.textContent = label;
  }

  seek(block) {
    const segment = this.segments[block - this.run.status.trimmed_blocks];
    if (segment) this.player.seek(segment.start + 1e-3);
  }
}
