// Connects the nodes' panels to the server's events.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { nodeAt, rootGraph } from "./graphs.js";
import { Jobs } from "./jobs.js";
import { menuItems } from "./lengthen.js";
import { Panel } from "./panel.js";
import { Report } from "./report.js";
import { Runs } from "./runs.js";
import { Summary } from "./summary.js";
import { addSwitch, settings } from "./switch.js";

const SAMPLERS = ["SparSPSampler", "SparSPSamplerCustom", "SparSPSamplerCustomAdvanced"];
const NAME_BASED_ID = /^[0-9a-f]{8}-[0-9a-f]{4}-5/; // the editor's own ids are random, which is version 4
const panels = new WeakMap();

const summary = new Summary(fileUrl, (id) => panels.has(nodeAt(id)) && nodeAt(id).graph === app.canvas.graph);

function showRuns(changed = runs.ours()) {
  for (const run of changed) panels.get(nodeAt(run.status.node))?.show(run);
  summary.show(runs.ours());
}

const runs = new Runs(
  () => rootGraph().id,
  (run) => showRuns([run]),
);

function fileUrl({ filename, subfolder, type }) {
  return api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type })}`);
}

const jobs = new Jobs(fileUrl, runs.workflow, (listed) => runs.refresh().then(() => runs.restore(listed)));

function after(target, name, more) {
  const original = target[name];
  target[name] = function (...args) {
    const result = original?.apply(this, args);
    more(...args);
    return result;
  };
}

function attach(node, panel, height) {
  panels.set(node, panel);
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => height };
  const widget = node.addDOMWidget("sparsp", "sparsp", panel.root, options);
  widget.serialize = false;
  node.setSize([Math.max(node.size[0], 440), node.computeSize()[1]]);
}

function addPanel(node) {
  const panel = new Panel(fileUrl, (on) => {
    app.canvas.emitBeforeChange();
    node.properties.loop = on;
    app.canvas.emitAfterChange();
  });
  attach(node, panel, 340);
  // ComfyUI would show the saved video a second time: one line for each renderer.
  node.onDrawBackground = () => {};
  node.hideOutputImages = true;
  after(node, "onConfigure", () => (panel.loop = node.properties.loop !== false));
  after(node, "onRemoved", () => panel.player.clear());
}

function setUpWidgets(node) {
  const [control, prefix] = ["control_after_generate", "filename_prefix"].map((name) => node.widgets.find((each) => each.name === name));
  if (control) control.value = "fixed";
  // The editor fills in dates and widgets' values only for a list of its own nodes.
  if (prefix) prefix.serializeValue = () => window.comfyAPI.utils.applyTextReplacements(app, prefix.value);
}

// ComfyUI's own notice says only that a node failed.
function showMistake({ detail: { exception_type, exception_message } }) {
  if (exception_type !== "sparsp_core.errors.InputError") return;
  app.extensionManager.toast.add({ severity: "error", summary: "SparSP", detail: exception_message, life: 15000 });
}

app.registerExtension({
  name: "SparSP",
  settings,
  getNodeMenuItems: menuItems,
  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("sparsp.css", import.meta.url) }));
    api.addEventListener("execution_error", showMistake);
    addSwitch(summary.button);
    document.body.append(summary.root);
    app.canvas.canvas.addEventListener("litegraph:set-graph", () => setTimeout(showRuns));
    runs.listen();
    jobs.listen();
  },
  nodeCreated(node) {
    if (SAMPLERS.includes(node.comfyClass)) addPanel(node);
    if ([...SAMPLERS, "SparSPShot", "SparSPExport"].includes(node.comfyClass)) setUpWidgets(node);
    if (node.comfyClass === "SparSPDoctor") attach(node, new Report(), 300);
  },
  // Every copy of a template that came with an id has that id, so the copies would show each other's runs.
  beforeConfigureGraph(workflow) {
    const ours = workflow.nodes?.some(({ type }) => SAMPLERS.includes(type));
    if (ours && NAME_BASED_ID.test(workflow.id)) delete workflow.id;
  },
  afterConfigureGraph() {
    showRuns();
    runs.refresh();
    jobs.refresh();
  },
});
