// Make it long. The server works out the edits from the workflow's prompt, and they are made here as one change.
import { app } from "../../scripts/app.js";
import { everyNode, nodeAt } from "./graphs.js";
import { ask } from "./runs.js";

const STOCK_SAMPLERS = ["KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced"];
const GAP = 60;

const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);
const linkInto = (node, name) => node.graph.getLink(node.inputs.find((input) => input.name === name)?.link);
const isSampler = (node) => STOCK_SAMPLERS.includes(node.type);
const fromOutside = (link, graph) => Boolean(link) && link.origin_id == graph.inputNode?.id;

function connect(graph, { origin_id, origin_slot }, node, name) {
  const slot = node.findInputSlot(name);
  if (fromOutside({ origin_id }, graph)) graph.inputNode.slots[origin_slot].connect(node.inputs[slot], node);
  else graph.getNodeById(origin_id).connect(origin_slot, node, slot);
}

// A value may also stand on the subgraph's own node, or on a primitive node that no prompt has.
function setValue(id, node, name, value) {
  const [widget, link] = [widgetOf(node, name), linkInto(node, name)];
  if (widget) widget.value = value;
  if (fromOutside(link, node.graph)) {
    const outer = id.slice(0, id.lastIndexOf(":"));
    setValue(outer, nodeAt(outer), node.graph.inputNode.slots[link.origin_slot].name, value);
  } else if (link) {
    const source = node.graph.getNodeById(link.origin_id);
    setValue(id.replace(/[^:]*$/, source.id), source, source.widgets?.[0]?.name ?? source.inputs[0].name, value);
  }
}

class Editor {
  added = new Map();

  node(id) {
    return this.added.get(id) ?? nodeAt(id);
  }

  // New nodes stand in a row to the right of all others.
  add(id, type, beside) {
    const [node, { graph, pos }] = [LiteGraph.createNode(type), this.node(beside)];
    node.pos = [GAP + Math.max(...graph.nodes.map((each) => each.pos[0] + each.size[0])), pos[1]];
    graph.add(node);
    this.added.set(id, node);
  }

  set(id, name, value) {
    setValue(id, this.node(id), name, value);
  }

  link(id, name, source, slot) {
    const node = this.node(id);
    connect(node.graph, { origin_id: this.node(source).id, origin_slot: slot }, node, name);
  }

  // An input gets all that another has: its value, its link, what happens after a run, and its place on a subgraph.
  copy(id, name, source, sourceName) {
    const [node, from] = [this.node(id), this.node(source)];
    const [widget, original, link] = [widgetOf(node, name), widgetOf(from, sourceName), linkInto(from, sourceName)];
    if (widget && original) widget.value = original.value;
    const [control, wanted] = [widget?.linkedWidgets?.[0], original?.linkedWidgets?.[0]];
    if (control && wanted) control.value = wanted.value;
    if (link) connect(node.graph, link, node, name);
    const proxies = source.includes(":") && nodeAt(source.slice(0, source.lastIndexOf(":"))).properties;
    const moved = ([owner, shown]) => owner == from.id && (shown === sourceName || (control && shown === control.name));
    if (!proxies?.proxyWidgets?.some(moved)) return;
    proxies.proxyWidgets = proxies.proxyWidgets.map((each) => (moved(each) ? [String(node.id), each[1] === sourceName ? name : each[1]] : each));
  }

  // All that read an output read another.
  move(source, sourceSlot, id, slot) {
    const [from, node] = [this.node(source), this.node(id)];
    const { graph } = node;
    for (const { target_id, target_slot } of (from.outputs[sourceSlot].links ?? []).map((link) => graph.getLink(link))) {
      if (target_id == graph.outputNode?.id) graph.outputNode.slots[target_slot].connect(node.outputs[slot], node);
      else node.connect(slot, graph.getNodeById(target_id), target_slot);
    }
  }

  // A node that a bypassed one or a subgraph's output still reads stays.
  remove(id) {
    const node = this.node(id);
    if (!node.outputs.some(({ links }) => links?.length)) node.graph.remove(node);
  }
}

export async function makeLong(node, seconds) {
  const { workflow, output: prompt } = await app.graphToPrompt();
  const every = [...everyNode()];
  const idsOf = (wanted) => every.filter(([, each]) => each === wanted).map(([id]) => id);
  const { edits, notes } = await ask("/sparsp/long", { prompt, workflow, nodes: idsOf(node), seconds });
  const touched = edits.flatMap(([kind, ...values]) => (kind === "add" ? values[2] : values[0])).map(nodeAt);
  if (touched.some((each) => each && idsOf(each).filter((id) => id in prompt).length > 1)) {
    throw new Error("Its subgraph is used more than once, and all would change. Unpack this one first.");
  }
  const editor = new Editor();
  app.canvas.emitBeforeChange();
  try {
    for (const [kind, ...values] of edits) editor[kind](...values);
  } finally {
    app.canvas.emitAfterChange();
  }
  app.canvas.setDirty(true, true);
  return notes;
}

async function askAndConvert(node) {
  const { dialog, toast } = app.extensionManager;
  const seconds = await dialog.prompt({ title: "Make it long", message: "How many seconds?", defaultValue: "30" });
  if (!seconds) return;
  try {
    const detail = [...(await makeLong(node, seconds)), "Undo takes it back."].join(" ");
    toast.add({ severity: "success", summary: "Ready to run", detail, life: 15000 });
  } catch (error) {
    toast.add({ severity: "error", summary: "It cannot be made long", detail: error.message, life: 20000 });
  }
}

export function menuItems(node) {
  const holdsOne = node.subgraph && [...everyNode(node.subgraph)].some(([, each]) => isSampler(each));
  return isSampler(node) || holdsOne ? [{ content: "Make it long", callback: () => askAndConvert(node) }] : [];
}
