"""The chart, installed."""

import json
import shutil
import tempfile

from tests.e2e.harness.node import ROOT

CHART = ROOT / "charts/cdi-async"
RELEASED = "06a77771c96dfed38dc9157cd2cb78ab9b7e2daa"


class Release:
    name = "cdi"
    namespace = "disk-system"  # Not `cdi`, so that a hard-coded namespace shows.

    def __init__(self, cluster, image, source=ROOT):
        self.cluster = cluster
        self.image = image
        self._installed = None
        # The chart as it is now, like the image: edits made during a run must not set the two apart.
        self._chart = tempfile.TemporaryDirectory()
        shutil.copytree(source / CHART.relative_to(ROOT), self._chart.name, dirs_exist_ok=True)

    def helm(self, *arguments, **options):
        return self.cluster.run("helm", *arguments, "--namespace", self.namespace, **options)

    def install(self, values=None, image=None):
        """Install or upgrade, with only these values. Does nothing if they are in place."""
        repository, _, tag = (image or self.image).rpartition(":")
        values = {"image": {"repository": repository, "tag": tag}, "hooks": {"timeoutSeconds": 100}, **(values or {})}
        if self._installed != values:
            self._installed = None
            options = ("--install", "--create-namespace", "--wait", "--reset-values", "--values", "-")
            self.helm("upgrade", self.name, self._chart.name, *options, stdin=json.dumps(values))
            self._installed = values

    def upgrade_reusing_values(self):
        """Helm then keeps the installed chart's defaults too, so the values that are new in this one are absent."""
        self._installed = None
        tag = f"--set-string=image.tag={self.image.rpartition(':')[2]}"
        self.helm("upgrade", self.name, self._chart.name, "--wait", "--reuse-values", tag)

    def uninstall(self):
        self._installed = None
        self.helm("uninstall", self.name, "--wait", "--ignore-not-found")

    def pods(self):
        return [pod for pod in self.cluster.list("pods", "-n", self.namespace) if pod["status"]["phase"] == "Running"]
