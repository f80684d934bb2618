// Connects the nodes' panels to the server's events.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { Panel } from "./panel.js";

const SAMPLERS = ["SparSPSampler", "SparSPSamplerCustom"];
const panels = new WeakMap();

async function post(route, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await api.fetchApi(route, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(`The server refused: ${await response.text()}`);
}

const server = {
  fileUrl: ({ filename, subfolder, type }) => api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type })}`),
  stop: ({ prompt_id, node }) => post("/sparsp/stop", { prompt_id, node }),
  // The prompt comes from the history, because the page's seeds may have moved on since.
  async resume({ prompt_id }) {
    const past = (await (await api.fetchApi(`/history/${encodeURIComponent(prompt_id)}`)).json())[prompt_id];
    if (!past) throw new Error("ComfyUI has forgotten that run. Press Run with the same seed to resume it.");
    const [, , prompt, extra_data] = past.prompt;
    for (const node of Object.values(prompt)) delete node.is_changed;
    await post("/prompt", { prompt, extra_data, client_id: api.clientId });
  },
};

// Inside a subgraph, a node's id is a path such as 12:7.
function panelAt(id) {
  let node = { subgraph: app.rootGraph ?? app.graph };
  for (const part of String(id).split(":")) node = node?.subgraph?.getNodeById(part);
  return node && panels.get(node);
}

function panelFor({ node, workflow }) {
  return !workflow || workflow === (app.rootGraph ?? app.graph).id ? panelAt(node) : undefined;
}

function panelInRun({ node, prompt_id }) {
  const panel = panelAt(node);
  return panel?.status?.prompt_id === prompt_id ? panel : undefined;
}

async function catchUp() {
  const response = await api.fetchApi("/sparsp/runs");
  for (const { status, blocks, previews } of response.ok ? await response.json() : []) {
    const panel = panelFor(status);
    if (!panel) continue;
    panel.show(status);
    for (const block of blocks) panel.block(block);
    for (const [block, image] of Object.entries(previews)) panel.preview({ block, image });
  }
}

function after(target, name, more) {
  const original = target[name];
  target[name] = function (...args) {
    const result = original?.apply(this, args);
    more(...args);
    return result;
  };
}

function addElement(node, root, height) {
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => height };
  const widget = node.addDOMWidget("sparsp", "sparsp", root, options);
  widget.serialize = false;
  node.setSize([Math.max(node.size[0], 440), node.computeSize()[1]]);
}

function addPanel(node) {
  const panel = new Panel(server);
  panels.set(node, panel);
  addElement(node, panel.root, 380);
  // ComfyUI would show the saved video a second time: one line for each renderer.
  node.onDrawBackground = () => {};
  node.hideOutputImages = true;
  after(node, "onExecuted", (output) => output?.images?.[0] && panel.result(output.images[0]));
  after(node, "onRemoved", () => panel.player.clear());
  const control = node.widgets.find((widget) => widget.name === "control_after_generate");
  if (control) control.value = "fixed";
}

function addReport(node) {
  const text = element("textarea", { className: "sparsp-report", readOnly: true, placeholder: "Press Run." });
  addElement(node, text, 300);
  after(node, "onExecuted", (output) => (text.value = output?.text?.[0] ?? ""));
}

app.registerExtension({
  name: "SparSP",
  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("sparsp.css", import.meta.url) }));
    api.addEventListener("sparsp.status", ({ detail }) => panelFor(detail)?.show(detail));
    api.addEventListener("sparsp.preview", ({ detail }) => panelInRun(detail)?.preview(detail));
    api.addEventListener("sparsp.block", ({ detail }) => {
      const panel = panelInRun(detail);
      if (panel && detail.index > panel.starts.length) catchUp();
      else panel?.block(detail);
    });
    api.addEventListener("reconnected", catchUp);
  },
  nodeCreated(node) {
    if (SAMPLERS.includes(node.comfyClass)) addPanel(node);
    if (node.comfyClass === "SparSPDoctor") addReport(node);
  },
  afterConfigureGraph: catchUp,
});
