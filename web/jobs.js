// The unfinished jobs on the server's disk, as a tab of the sidebar.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { ask, resumeJob } from "./runs.js";

const size = (bytes) => (bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);

function describe(job) {
  const blocks = `${job.finished_blocks} of ${job.blocks ?? "?"} blocks`;
  const seed = job.seed === null ? [] : [`seed ${job.seed}`];
  return [blocks, ...seed, size(job.bytes), new Date(1000 * job.modified).toLocaleString()].join(", ");
}

export class Jobs {
  // `workflow()` is the id of the open workflow, and `changed(jobs)` is called with each new list.
  constructor(fileUrl, workflow, changed) {
    Object.assign(this, { fileUrl, workflow, changed, shown: "" });
    this.complaint = element("div", { className: "bad", hidden: true });
    this.list = element("div");
    this.root = element("div", { className: "sparsp-jobs" }, element("h3", {}, "Unfinished SparSP jobs"), this.complaint, this.list);
  }

  listen() {
    app.extensionManager.registerSidebarTab({
      id: "sparsp-jobs",
      icon: "pi pi-replay",
      title: "Unfinished",
      label: "Unfinished",
      tooltip: "Unfinished SparSP jobs",
      type: "custom",
      render: (parent) => {
        parent.replaceChildren(this.root);
        this.refresh();
      },
    });
    api.addEventListener("status", ({ detail }) => detail && this.refresh());
  }

  async refresh() {
    const asked = (this.latest = ask("/sparsp/jobs").catch(() => null));
    const jobs = await asked;
    if (!jobs || asked !== this.latest) return;
    this.changed(jobs);
    if (JSON.stringify(jobs) === this.shown) return;
    this.shown = JSON.stringify(jobs);
    this.list.replaceChildren(...(jobs.length ? jobs.map((job) => this.row(job)) : ["There are none."]));
  }

  row(job) {
    const resume = this.button("Resume", job.queued || !job.has_prompt, () => this.resume(job));
    const discard = this.button("Discard", job.queued, () => this.discard(job));
    const links = job.videos.map((file) => element("a", { href: this.fileUrl(file), target: "_blank" }, "Play"));
    const hint = job.queued ? "In the queue." : job.has_prompt ? "" : "To go on, queue its workflow with the same seed.";
    return element(
      "div",
      { className: "job" },
      element("b", {}, job.filename_prefix ?? "A job with no stored prompt"),
      element("div", {}, describe(job)),
      element("div", { className: "row" }, resume, discard, ...links, hint),
    );
  }

  button(label, disabled, act) {
    const button = element("button", { disabled }, label);
    button.onclick = async () => {
      button.disabled = this.complaint.hidden = true;
      await act().catch((error) => Object.assign(this.complaint, { textContent: error.message, hidden: false }));
      button.disabled = false;
      this.refresh();
    };
    return button;
  }

  // Its workflow is opened, unless it is already, since that is where it plays.
  async resume(job) {
    const workflow = (await resumeJob(job.id)).extra_pnginfo?.workflow;
    if (workflow && job.workflow !== this.workflow()) await app.loadGraphData(workflow);
  }

  async discard(job) {
    const message = `Delete what was sampled of this job? It has ${describe(job)}.`;
    const sure = await app.extensionManager.dialog.confirm({ title: "Discard the job", message, type: "delete" });
    if (sure) await ask("/sparsp/jobs/discard", { id: job.id });
  }
}
