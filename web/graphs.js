// Finding nodes by the ids that they have in a prompt. Inside a subgraph, an id is a path such as 12:7.
import { app } from "../../scripts/app.js";

export const rootGraph = () => app.rootGraph ?? app.graph;

export function nodeAt(id) {
  let node = { subgraph: rootGraph() };
  for (const part of String(id).split(":")) node = node?.subgraph?.getNodeById(part);
  return node;
}

// A node in a subgraph that is used twice comes twice.
export function* everyNode(graph = rootGraph(), prefix = "") {
  for (const node of graph.nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* everyNode(node.subgraph, `${prefix}${node.id}:`);
  }
}
