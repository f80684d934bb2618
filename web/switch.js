// The switch beside Run and the pool's settings, which go along with every prompt while it is on.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";

const ON = "SparSP.Switch";
const combo = (...options) => ({ type: "combo", options, defaultValue: options[0] });
const number = (defaultValue) => ({ type: "number", defaultValue, attrs: { min: 0 } });
const POOL = {
  devices: { type: "text", defaultValue: "auto", tooltip: "auto, or cards as nvidia-smi numbers them, such as 0,2" },
  stages: { ...number(0), tooltip: "How many groups the cards form. At 0 the planner chooses" },
  exchange: { ...combo("auto", "routed", "ulysses"), tooltip: "How the cards of one group share attention" },
  transport: { ...combo("auto", "shared", "distributed"), tooltip: "How data moves between cards" },
  idle_minutes: { ...number(10), tooltip: "How long the workers stay ready after a run" },
  trace: { type: "boolean", defaultValue: false, tooltip: "Write each worker's timeline to output/sparsp_traces" },
  link_precision: { ...combo("exact", "int8"), tooltip: "int8 halves the data between cards, and changes the video slightly" },
};

const get = (id) => app.extensionManager.setting.get(id);
const toggle = element("button", { title: "Run this workflow's videos on all your GPUs, without changing it" }, "SparSP");
toggle.setAttribute("role", "switch");
toggle.onclick = () => app.extensionManager.setting.set(ON, !get(ON));
const showState = (on) => toggle.setAttribute("aria-checked", Boolean(on));

export const settings = [
  { id: ON, name: "Run videos on all GPUs", category: ["SparSP", "Switch", "on"], type: "boolean", defaultValue: false, onChange: showState },
  ...Object.entries(POOL).map(([name, setting], index) => ({
    id: `SparSP.Pool.${name}`,
    name,
    category: ["SparSP", "Pool", name],
    sortOrder: -index,
    ...setting,
  })),
];

function withSwitch(text) {
  const body = JSON.parse(text);
  if (body.extra_data?.sparsp !== undefined) return text;
  const pool = Object.fromEntries(Object.keys(POOL).map((name) => [name, get(`SparSP.Pool.${name}`)]));
  return JSON.stringify({ ...body, extra_data: { ...body.extra_data, sparsp: { auto: true, pool } } });
}

// The editor has no hook for a prompt's extra_data.
export function addSwitch(...besides) {
  const fetchApi = api.fetchApi;
  api.fetchApi = function (route, options) {
    const queues = route === "/prompt" && options?.method === "POST" && get(ON);
    return fetchApi.call(this, route, queues ? { ...options, body: withSwitch(options.body) } : options);
  };
  showState(get(ON));
  app.menu.settingsGroup.element.before(element("div", { className: "sparsp-switch" }, toggle, ...besides));
}
