"""The operator on a real API server with a garbage collector. The test plays the kubelet and the components."""

import json
import ssl
import threading
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

from cdi_async import installation as kinds
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Event
from cdi_async.reconcilers.operator.callbacks import CALLBACKS
from cdi_async.reconcilers.operator.controllers import TIMING, controllers
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.runtime import Controller, Source, metadata_only
from tests.support.kube import annotations, condition
from tests.support.waiting import eventually

CHART = Path(__file__).parents[2] / "charts/cdi-async"
COMPONENTS = ("cdi-apiserver", "cdi-deployment", "cdi-uploadproxy")
RBAC = "rbac.authorization.k8s.io"


@contextmanager
def upload_api_stand_in(sandbox):
    """Answers the cluster's check of the APIService, on loopback. Yields its port."""
    listing = {"kind": "APIResourceList", "groupVersion": "upload.cdi.kubevirt.io/v1beta1", "resources": []}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(listing).encode())

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sandbox.directory / "server.crt", sandbox.directory / "server.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def patch(kind, name, body, patch_type="merge"):
    return {"resourceType": kind, "resourceName": name, "type": patch_type, "patch": json.dumps(body)}


class Installation:
    def __init__(self, kube, api_port, directory):
        self.kube, self.namespace, self.api_port, self._directory = kube, kube.namespace, api_port, directory
        self.stuck = set()  # Deployments that never come up.

    def spec(self, *patches, flags=None, **fields):
        """A spec under which the cluster calls loopback in place of the Service `cdi-api`."""
        port = [{"op": "replace", "path": "/webhooks/0/clientConfig/service/port", "value": self.api_port}]
        to_loopback = [
            patch("Service", "cdi-api", {"spec": {"type": "ExternalName", "externalName": "localhost"}}),
            patch("APIService", "*", {"spec": {"service": {"port": self.api_port}}}),
            patch("ValidatingWebhookConfiguration", "*", port, "json"),
            patch("MutatingWebhookConfiguration", "*", port, "json"),
        ]
        customized = {"patches": [*patches, *to_loopback], **({"flags": flags} if flags else {})}
        return {"customizeComponents": customized, **fields}

    def kubeconfig_of(self, account):
        user = {"token": self.kube.sandbox.token, "as": f"system:serviceaccount:{self.namespace}:{account}"}
        return self.kube.sandbox.write_kubeconfig(self._directory / account, user=user)

    async def grant_operator_rights(self):
        """As the chart does."""
        rules = yaml.safe_load((CHART / "files/operator-rules.yaml").read_text())
        subjects = [{"kind": "ServiceAccount", "name": "cdi-operator", "namespace": self.namespace}]
        for role, binding, scope in (
            (kinds.CLUSTER_ROLE, kinds.CLUSTER_ROLE_BINDING, "cluster"),
            (kinds.ROLE, kinds.ROLE_BINDING, "namespaced"),
        ):
            await self.kube.create(role, self.namespace, rules=rules[scope])
            reference = {"apiGroup": RBAC, "kind": role.name, "name": self.namespace}
            await self.kube.create(binding, self.namespace, roleRef=reference, subjects=subjects)
        await eventually(lambda: self.may("cdi-operator", "list", "secrets", self.namespace))
        await eventually(lambda: self.may("cdi-operator", "list", "pods"))

    async def may(self, account, verb, resource, namespace="", group="", groups=()):
        asked = {"verb": verb, "resource": resource, "namespace": namespace, "group": group}
        user = f"system:serviceaccount:{self.namespace}:{account}"
        review = {"spec": {"user": user, "groups": groups, "resourceAttributes": asked}}
        answer = await self.kube.client.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
        return json.loads(answer)["status"]["allowed"]

    @asynccontextmanager
    async def operator(self, callbacks=CALLBACKS, **settings):
        settings = Settings(**{"namespace": self.namespace, "image": "example/cdi:1", "version": "1.0.0", **settings})
        kubelet = Controller(Source(metadata_only(kinds.DEPLOYMENT), namespace=self.namespace), self._start_pods)
        options = {"kubeconfig": self.kubeconfig_of("cdi-operator"), "timing": TIMING}
        async with self.kube.running(kubelet), self.kube.running(*controllers(settings, callbacks), **options) as ours:
            yield ours

    async def _start_pods(self, context, key):
        deployment = await self.kube.get(kinds.DEPLOYMENT, key.name)
        if deployment and key.name in COMPONENTS and key.name not in self.stuck:
            counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), deployment["spec"]["replicas"])
            generation = deployment["metadata"]["generation"]
            await self.kube.set_status(kinds.DEPLOYMENT, key.name, observedGeneration=generation, **counts)
            if key.name == "cdi-deployment" and not await self.kube.get(CDIConfig, "config"):
                await context.client.apply(CDIConfig, {"metadata": {"name": "config"}, "spec": {}}, manager="test")

    async def unstick(self, name):
        self.stuck.discard(name)
        await self.kube.annotate(kinds.DEPLOYMENT, name, {"nudged": "yes"})

    async def create(self, *patches, name="cdi", **fields):
        body = {"metadata": {"name": name}, "spec": self.spec(*patches, **fields)}
        await self.kube.client.apply(CDI, body, manager="test", force=True)
        return await self.kube.get(CDI, name)

    change = create

    async def deployed(self, version="1.0.0"):
        def done(resource):
            status = resource["status"]
            found = (status["phase"], status["observedVersion"], status["observedGeneration"])
            healthy = condition(resource, "Degraded")["status"] == "False" and kinds.IMPLEMENTATION in annotations(
                resource
            )
            return healthy and found == ("Deployed", version, resource["metadata"]["generation"])

        return await self.kube.until(CDI, "cdi", done)

    async def says(self, type_, text, name="cdi"):
        return await self.kube.until(CDI, name, lambda resource: text in condition(resource, type_)["message"])

    async def event(self, resource, reason, text=""):
        async def look():
            seen = await self.kube.client.list(
                Event, "default", fields=f"involvedObject.uid={resource['metadata']['uid']}"
            )
            return [event for event in seen if event.reason == reason and text in event.message]

        return (await eventually(look))[0]

    async def pod_spec(self, name):
        return (await self.kube.get(kinds.DEPLOYMENT, name))["spec"]["template"]["spec"]

    async def clear(self):
        """Remove what is cluster-wide, so that the next test starts afresh."""
        kube = self.kube
        for kind in (kinds.API_SERVICE, *kinds.WEBHOOKS, kinds.CLUSTER_ROLE, kinds.CLUSTER_ROLE_BINDING):
            await kube.client.request("DELETE", kind.path(), query={"labelSelector": "cdi.kubevirt.io"})
        for resource in await kube.list(CDI):
            await kube.patch(CDI, resource["metadata"]["name"], {"metadata": {"finalizers": None}})
            await kube.delete(CDI, resource["metadata"]["name"])
        await kube.delete(CDIConfig, "config")
