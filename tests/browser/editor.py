"""ComfyUI's editor in a page."""

import itertools
import json

from testkit.comfyui import ROOT

_copies = itertools.count(1)


def shipped(name):
    return json.loads((ROOT / "workflows" / f"{name}.json").read_text())


class Editor:
    """`errors` has what the page logs once a workflow is opened; the stock page logs some as it starts."""

    def __init__(self, page, server, folder, vue=False, palette="dark", minimap=False):
        self.page, self.server, self.folder, self.errors = page, server, folder, []
        settings = {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": palette}
        settings |= {"Comfy.Workflow.ShowMissingModelsWarning": False, "Comfy.Minimap.Visible": minimap}
        settings["Comfy.VersionCompatibility.DisableWarnings"] = True
        settings["LiteGraph.Canvas.MaximumFps"] = 5  # it is drawn in software, on the workers' cores
        server.request("/settings", settings | {"Comfy.Notification.ShowVersionUpdates": False})
        page.set_default_timeout(150_000)
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("console", self._logged)
        page.goto(server.address)
        self.wait_until_ready()

    def _logged(self, message):
        registry = "api.comfy.org" in message.text + message.location["url"]  # the page looks every pack up there
        minimap = "graph that was never set up" in message.text  # the older page's own, when its minimap is off
        if message.type == "error" and not registry and not minimap:
            self.errors.append(f"{message.text} {message.location['url']}")

    def wait_until_ready(self):
        self.page.wait_for_function("window.app?.vueAppReady && app.extensionManager.workflow.activeWorkflow")
        self.page.wait_for_timeout(1000)

    def _forget_stock_errors(self):
        assert not [error for error in self.errors if "sparsp" in error.lower()]
        self.errors.clear()

    def open(self, workflow):
        self._forget_stock_errors()
        self.page.evaluate("workflow => app.loadGraphData(workflow)", workflow)

    def open_template(self, name):
        """As the template browser does. It gives the path of the new tab."""
        self._forget_stock_errors()
        self.page.evaluate(
            "([workflow, name]) => app.loadGraphData(workflow, true, true, name, { openSource: 'template' })",
            [shipped(name), f"{name} {next(_copies)}"],
        )
        return self.page.evaluate("app.extensionManager.workflow.activeWorkflow.path")

    def switch_to(self, path):
        self.page.locator(".workflow-tabs").get_by_text(
            path.removeprefix("workflows/").removesuffix(".json"), exact=True
        ).click()
        self.page.wait_for_function("path => app.extensionManager.workflow.activeWorkflow.path === path", arg=path)

    def edit(self, script, argument=None):
        """In the script, `titled(title)` finds a node and `add(type)` makes one."""
        return self.page.evaluate(
            """(argument) => {
                const titled = (title) => app.graph.nodes.find((node) => node.title === title);
                const add = (type) => {
                    const node = LiteGraph.createNode(type);
                    app.graph.add(node);
                    node.pos = [340, 500];
                    return node;
                };
                app.canvas.emitBeforeChange();
                try { SCRIPT } finally { app.canvas.emitAfterChange(); }
            }""".replace("SCRIPT", script),
            argument,
        )

    def runs(self):
        return self.server.request(f"/sparsp/runs?workflow={self.page.evaluate('app.graph.id')}")

    def button(self, name):
        return self.page.locator(".sparsp").get_by_role("button", name=name)

    def set(self, title, **values):
        self.edit(
            """const [title, values] = argument;
            for (const each of titled(title).widgets) if (each.name in values) each.value = values[each.name];""",
            [title, values],
        )

    def slow_down(self, seconds):
        """Put the tests' pause between the model and every sampler."""
        self.page.evaluate(
            """(seconds) => {
                const slow = LiteGraph.createNode("TestSlow");
                app.graph.add(slow);
                slow.pos = [380, 400];
                slow.widgets[0].value = seconds;
                app.graph.findNodesByType("UNETLoader")[0].connect(0, slow, 0);
                for (const sampler of app.graph.findNodesByType("SparSPSampler")) slow.connect(0, sampler, 0);
            }""",
            seconds,
        )

    def fit_view(self):
        self.page.evaluate("app.extensionManager.command.execute('Comfy.Canvas.FitView')")

    def press_run(self):
        self.fit_view()
        self.page.get_by_role("button", name="Run", exact=True).first.click()

    def queue(self):
        """What the Run button does, wherever a notice may cover it."""
        self.page.evaluate("app.extensionManager.command.execute('Comfy.QueuePrompt')")

    def dismiss(self):
        """Close what ComfyUI shows after an error."""
        self.page.keyboard.press("Escape")
        self.page.evaluate("app.extensionManager.toast.removeAll()")

    def wait_for_video(self, condition, index=0):
        self.page.wait_for_function(
            f"(video => video && ({condition}))(document.querySelectorAll('.sparsp video')[{index}])"
        )

    def wait_for_text(self, text, index=0):
        self.page.locator(".sparsp .text").nth(index).filter(has_text=text).wait_for()

    def screenshot(self, name):
        self.page.screenshot(path=self.folder / f"{name}.png")
