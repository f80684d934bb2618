// Marking a range in the player, and making it again from the video's take with a new seed.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { ask } from "./runs.js";

const USUAL_SECONDS = 4;

// The workflow stays as it is. Only the queued prompt has the take, the range and the new seeds.
async function queue(id, video, start_seconds, end_seconds) {
  const { workflow, output: prompt } = await app.graphToPrompt();
  if (!prompt[id]) throw new Error("The sampler is muted or bypassed.");
  const { inputs } = prompt[id];
  const seed = Math.floor(Math.random() * 2 ** 48);
  const name = [video.subfolder, video.filename.replace(/\.mp4$/, ".take")].filter(Boolean).join("/");
  prompt.redo_take = { class_type: "SparSPLoadTake", inputs: { take: `${name} [${video.type}]` } };
  prompt.redo_range = { class_type: "SparSPRedo", inputs: { samples: ["redo_take", 0], start_seconds, end_seconds } };
  prompt.redo_noise = { class_type: "RandomNoise", inputs: { noise_seed: seed } };
  Object.assign(inputs, { latent_image: ["redo_range", 0] }, inputs.noise ? { noise: ["redo_noise", 0] } : { seed });
  delete inputs.continue_from;
  for (let shot = prompt[inputs.shots?.[0]]; shot; shot = prompt[shot.inputs.previous?.[0]]) shot.inputs.seed = seed;
  const later = new Set([id]);
  for (const each of later) {
    for (const [key, node] of Object.entries(prompt)) {
      if (Object.values(node.inputs).some((value) => Array.isArray(value) && value[0] === each)) later.add(key);
    }
  }
  const extra_data = { extra_pnginfo: { workflow } };
  await ask("/prompt", { prompt, extra_data, partial_execution_targets: [...later], client_id: api.clientId });
}

export class Redo {
  // `time()` is the player's, `marked()` is called when the range changes, and `button` makes one of the panel's.
  constructor(time, marked, button) {
    const field = (title) => element("input", { type: "number", min: 0, step: 0.1, title, oninput: marked });
    [this.from, this.to] = [field("Where the range begins, in seconds"), field("Where it ends")];
    const marker = (label, input) => {
      const onclick = () => {
        input.value = time().toFixed(2);
        marked();
      };
      return element("button", { title: "Mark the frame that is showing", onclick }, label);
    };
    this.button = button("Redo", "Make this range again, with a new seed and the prompt as it is now", async (run) => {
      const [start, end] = this.range;
      if (!(start < end)) throw new Error("Mark a range first: From must be before To.");
      return queue(run.status.node, this.video, start, end);
    });
    this.button.hidden = false;
    const parts = [marker("From", this.from), this.from, marker("To", this.to), this.to, this.button];
    this.root = element("div", { className: "row redo", hidden: true }, ...parts);
  }

  get range() {
    const start = this.from.valueAsNumber;
    return [start, this.to.value === "" ? start + USUAL_SECONDS : this.to.valueAsNumber];
  }

  show({ status, queued }, item, busy) {
    this.video = status.videos?.[item];
    this.root.hidden = status.phase !== "done" || !this.video || status.report?.takes?.length === 0;
    this.button.disabled = busy || queued;
  }
}
