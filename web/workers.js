// What the pool did in a run: a row for each worker, and the gain.
import { element } from "./dom.js";

const ROWS_OF_WORKERS = 3; // more go into two columns, without their figures
const SHARES = ["compute", "transfer", "wait"];

function workerRow(worker) {
  const total = SHARES.reduce((sum, name) => sum + worker[`${name}_s`], 0) || 1;
  const percent = (name) => Math.round((100 * worker[`${name}_s`]) / total);
  const parts = SHARES.map((name) => element("i", { className: name, style: `width: ${percent(name)}%` }));
  const label = `${worker.device}  ${worker.compute_s.toFixed(1)} s  ${(worker.peak_bytes / 1e9).toFixed(1)} GB`;
  const shares = SHARES.map((name) => `${name} ${percent(name)}%`).join("  ");
  const bar = element("span", { className: "bar" }, ...parts);
  const figures = element("span", { className: "shares" }, shares);
  return element("div", { title: shares }, element("span", {}, label), bar, figures);
}

export function showWorkers(root, { workers = [] }) {
  root.replaceChildren(...workers.map(workerRow));
  root.classList.toggle("many", workers.length > ROWS_OF_WORKERS);
}

export function gain({ report }) {
  const shown = report?.workers?.length > 1 && report.window_passes !== 0;
  return shown ? `${report.estimated_gain.toFixed(1)}× one card (estimate)` : "";
}
