"""ComfyUI's editor in a page."""

import json

from scripts.comfyui import ROOT


def shipped(name):
    return json.loads((ROOT / "workflows" / f"{name}.json").read_text())


class Editor:
    """`errors` has what the page logs once a workflow is opened; the stock page logs some as it starts."""

    def __init__(self, page, server, folder, vue=False, palette="dark"):
        self.page, self.folder, self.errors = page, folder, []
        settings = {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": palette}
        settings |= {"Comfy.Workflow.ShowMissingModelsWarning": False, "Comfy.Minimap.Visible": False}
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

    def open(self, workflow):
        assert not [error for error in self.errors if "sparsp" in error.lower()]
        self.errors.clear()
        self.page.evaluate("workflow => app.loadGraphData(workflow)", workflow)

    def set(self, title, **values):
        self.page.evaluate(
            """([title, values]) => {
                const node = app.graph.nodes.find((each) => each.title === title);
                for (const widget of node.widgets) if (widget.name in values) widget.value = values[widget.name];
            }""",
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

    def wait_for_video(self, condition, index=0):
        self.page.wait_for_function(
            f"(video => video && ({condition}))(document.querySelectorAll('.sparsp video')[{index}])"
        )

    def wait_for_text(self, text, index=0):
        self.page.locator(".sparsp .text").nth(index).filter(has_text=text).wait_for()

    def screenshot(self, name):
        self.page.screenshot(path=self.folder / f"{name}.png")
