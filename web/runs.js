// What this page knows of each node's latest run. It outlives the panels, which are made anew when workflows switch.
import { api } from "../../scripts/api.js";

const RUNNING = ["starting", "sampling", "decoding"];
const POLL_MILLISECONDS = 1000;
const LOST = "ComfyUI was restarted during this run.";

export const isRunning = ({ phase }) => RUNNING.includes(phase);
const keyOf = ({ workflow, node }) => `${workflow}/${node}`;

export async function ask(route, body) {
  const headers = { "Content-Type": "application/json" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : { cache: "no-store" };
  const response = await api.fetchApi(route, options).catch(() => {
    throw new Error("ComfyUI does not answer. Start it again, and try once more.");
  });
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  throw new Error(answer.error?.message ?? answer.error ?? `ComfyUI answered with error ${response.status}.`);
}

// The keys for ComfyUI's paid nodes are not stored with a job, so they go along as with any prompt.
export function resumeJob(id) {
  const extra_data = { auth_token_comfy_org: api.authToken, api_key_comfy_org: api.apiKey };
  return ask("/sparsp/jobs/resume", { id, extra_data, client_id: api.clientId });
}

// `blocks` and `drafts` hold their events by batch item and index.
class Run {
  constructor(status) {
    Object.assign(this, { status, blocks: [], drafts: [], previews: {}, queued: false, item: null });
  }

  addBlock(block) {
    (this.blocks[block.batch] ??= [])[block.index] = block;
  }

  addDraft(draft) {
    const drafts = (this.drafts[draft.batch] ??= []);
    if (!(drafts[draft.index]?.steps > draft.steps)) drafts[draft.index] = draft;
  }

  // Its place in ComfyUI's queue has the very prompt, while the page's seeds may have moved on. A restart loses it.
  async findItem() {
    const id = this.status.prompt_id;
    this.item ??= (await ask("/queue")).queue_running?.find((item) => item[1] === id);
    this.item ??= (await ask(`/history/${encodeURIComponent(id)}`))[id]?.prompt;
    return this.item;
  }

  stop() {
    return ask("/sparsp/stop", { prompt_id: this.status.prompt_id, node: this.status.node });
  }

  async resume() {
    await (this.job ? resumeJob(this.job) : this.queueAgain());
    this.queued = true;
  }

  async queueAgain() {
    if (!(await this.findItem())) throw new Error("ComfyUI has forgotten that run. Press Run with the same seed.");
    const [, , prompt, extra_data, partial_execution_targets] = this.item;
    for (const node of Object.values(prompt)) delete node.is_changed;
    extra_data.sparsp ??= null; // so that the switch stays as it was for that run
    await ask("/prompt", { prompt, extra_data, partial_execution_targets, client_id: api.clientId });
  }
}

// Events reach only the page that queued the prompt. Any other page asks, for as long as the queue has work.
export class Runs {
  // `workflow()` is the id of the open workflow, and `changed(run)` is called with each of its runs that changes.
  constructor(workflow, changed) {
    Object.assign(this, { workflow, changed, known: new Map(), heard: 0, busy: false, asking: Promise.resolve() });
  }

  listen() {
    const on = (name, act) => api.addEventListener(name, ({ detail }) => act(detail));
    const onPart = (name, add) =>
      on(name, (part) => {
        const same = ({ status }) => status.prompt_id === part.prompt_id && status.node === part.node;
        const run = [...this.known.values()].find(same);
        if (!run) return;
        add(run, part);
        this.tell(run);
      });
    on("sparsp.status", (status) => {
      this.heard = performance.now();
      if (status.workflow) this.tell(this.take(status));
    });
    onPart("sparsp.block", (run, block) => run.addBlock(block));
    onPart("sparsp.draft", (run, draft) => run.addDraft(draft));
    onPart("sparsp.preview", (run, { block, image }) => (run.previews[block] = image));
    on("status", (status) => {
      this.busy = status?.exec_info?.queue_remaining > 0;
      this.connected(Boolean(status));
      if (status) this.refresh();
    });
    const quiet = () => performance.now() - this.heard > 2 * POLL_MILLISECONDS;
    const poll = async () => {
      if ((this.busy || this.ours().some((run) => isRunning(run.status) && !run.offline)) && quiet()) await this.refresh();
      setTimeout(poll, POLL_MILLISECONDS);
    };
    poll();
  }

  ours() {
    return [...this.known.values()].filter((run) => run.status.workflow === this.workflow());
  }

  tell(run) {
    if (run.status.workflow === this.workflow()) this.changed(run);
  }

  connected(yes) {
    for (const run of this.known.values()) {
      run.offline = !yes && isRunning(run.status);
      this.tell(run);
    }
  }

  take(status) {
    let run = this.known.get(keyOf(status));
    if (run?.status.prompt_id !== status.prompt_id) {
      this.known.set(keyOf(status), (run = new Run(status)));
      if (status.stoppable && isRunning(status)) run.findItem().catch(() => {}); // Resume looks again
    }
    run.status = status;
    return run;
  }

  // A node whose run the server has forgotten shows its newest job on the disk.
  restore(jobs) {
    for (const job of jobs.filter(({ workflow, queued }) => workflow === this.workflow() && !queued)) {
      if (this.known.has(keyOf(job))) continue;
      const text = `A run with seed ${job.seed} ended after ${job.finished_blocks} of ${job.blocks} blocks. Resume goes on from there.`;
      const { workflow, node, videos } = job;
      const run = this.take({ workflow, node, videos, text, prompt_id: job.id, phase: "stopped" });
      run.job = job.id;
      this.tell(run);
    }
  }

  refresh() {
    return (this.asking = this.asking.then(() => this.catchUp()).catch(() => {}));
  }

  async catchUp() {
    const workflow = this.workflow();
    const before = new Map([...this.known].map(([key, run]) => [key, run.status]));
    const overtaken = (key) => this.known.get(key)?.status !== before.get(key); // by an event, which is newer
    const listed = await ask(`/sparsp/runs?${new URLSearchParams({ workflow })}`);
    for (const { status, blocks, drafts, previews, queued = false } of listed) {
      const run = overtaken(keyOf(status)) ? this.known.get(keyOf(status)) : this.take(status);
      if (run.status.prompt_id !== status.prompt_id) continue;
      for (const block of blocks) run.addBlock(block);
      for (const draft of drafts) run.addDraft(draft);
      Object.assign(run, { queued, previews: { ...run.previews, ...previews } });
    }
    const keys = new Set(listed.map(({ status }) => keyOf(status)));
    for (const [key, run] of this.known) {
      if (run.status.workflow !== workflow || keys.has(key) || overtaken(key)) continue;
      run.queued = false;
      if (!isRunning(run.status)) continue;
      const advice = run.status.stoppable ? " Resume goes on from what it had finished." : "";
      // ComfyUI empties its temp folder as it starts, and the segments were in it.
      Object.assign(run, { status: { ...run.status, phase: "failed", text: LOST + advice }, blocks: [], drafts: [] });
    }
    this.ours().forEach(this.changed);
  }
}
