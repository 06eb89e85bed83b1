import base64

from cdi_async import installation as kinds
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Pod
from cdi_async.pki.certificates import read_bundle, signed_by_any
from tests.support import program
from tests.support.installation import COMPONENTS, patch
from tests.support.kube import annotations, condition, idle, total, writes
from tests.support.waiting import eventually


def states(resource):
    return [condition(resource, name)["status"] for name in ("Available", "Progressing", "Degraded")]


async def test_a_new_resource_is_deployed_and_a_restart_writes_nothing(installation, kube):
    installation.stuck = {"cdi-apiserver"}
    async with installation.operator(rollout="first", resources={"cdi-apiserver": {"limits": {"cpu": 0.5}}}):
        await installation.create(uninstallStrategy="BlockUninstallIfWorkloadsExist")
        spec = {"containers": [{"name": "cdi-apiserver", "image": "example/cdi:1"}]}
        await kube.create(Pod, "api-1", labels={"cdi.kubevirt.io": "cdi-apiserver"}, spec=spec)
        waiting = {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}
        await kube.set_status(Pod, "api-1", containerStatuses=[{"name": "cdi-apiserver", "state": waiting}])

        why = "Deployment cdi-apiserver is not ready: pod api-1: ImagePullBackOff: no such image."
        resource = await installation.says("Progressing", why)
        assert (resource["status"]["phase"], states(resource)) == ("Deploying", ["False", "True", "False"])
        assert "observedGeneration" not in resource["status"]
        assert not await kube.get(kinds.API_SERVICE, kinds.UPLOAD_API)

        await installation.unstick("cdi-apiserver")
        resource = await installation.deployed()
        assert states(resource) == ["True", "False", "False"]
        assert resource["metadata"]["finalizers"] == ["operator.cdi.kubevirt.io"]
        assert annotations(resource)[kinds.ROLLOUT] == "first"
        for reason in ("DeployStarted", "CreateResourceSuccess", "DeployCompleted"):
            await installation.event(resource, reason)

    async with installation.operator(rollout="first", resources={"cdi-apiserver": {"limits": {"cpu": 0.5}}}) as again:
        for name in ("crds", "operator", "certificates"):
            await eventually(lambda name=name: total(again, "controller_runtime_reconcile_total", controller=name))
        await idle(again)
        assert (writes(again), total(again, "controller_runtime_reconcile_errors_total")) == (0, 0)

    assert await installation.may("cdi-sa", "create", "secrets", "default")
    assert await installation.may("cdi-sa", "get", "secrets", installation.namespace)
    for account in ("cdi-sa", "cdi-apiserver", "cdi-uploadproxy", "cdi-operator"):
        assert not await installation.may(account, "get", "secrets", "default")
    assert not await installation.may("cdi-operator", "delete", kinds.CRD.plural, group=kinds.CRD.group)
    assert await installation.may(
        "anyone", "get", "cdiconfigs", group="cdi.kubevirt.io", groups=["system:authenticated"]
    )


async def test_drift_is_repaired_and_what_others_added_is_kept(installation, kube):
    async with installation.operator():
        resource = await installation.create(uninstallStrategy="BlockUninstallIfWorkloadsExist")
        await installation.deployed()
        role, pod = await kube.get(kinds.CLUSTER_ROLE, "cdi"), await installation.pod_spec("cdi-deployment")
        webhook = (await kube.get(kinds.VALIDATING_WEBHOOK, "cdi-api-validate"))["webhooks"][0]
        narrowed = {"matchLabels": {"managed": "no"}}

        tampered = {"containers": [pod["containers"][0] | {"env": [{"name": "X", "value": "y"}]}]}
        edit = {"metadata": {"labels": {"team": "a"}}, "spec": {"replicas": 0, "template": {"spec": tampered}}}
        await kube.patch(kinds.DEPLOYMENT, "cdi-deployment", edit)
        await kube.patch(kinds.CLUSTER_ROLE, "cdi", {"rules": role["rules"][1:]})
        changed = webhook | {"namespaceSelector": narrowed, "timeoutSeconds": 1}
        await kube.patch(kinds.VALIDATING_WEBHOOK, "cdi-api-validate", {"webhooks": [changed]})
        await kube.label(kinds.SERVICE_ACCOUNT, "cdi-sa", {"cdi.kubevirt.io": None, kinds.CREATE_VERSION_LABEL: None})
        deleted = [
            (kinds.SERVICE, "cdi-uploadproxy"),
            (kinds.CONFIG_MAP, "cdi-config"),
            (kinds.SECRET, "cdi-apiserver-server-cert"),
        ]
        for kind, name in deleted:
            await kube.delete(kind, name)

        repaired = await kube.until(kinds.DEPLOYMENT, "cdi-deployment", lambda found: found["spec"]["replicas"] == 1)
        assert (repaired["spec"]["template"]["spec"], repaired["metadata"]["labels"]["team"]) == (pod, "a")
        await kube.until(kinds.CLUSTER_ROLE, "cdi", lambda found: found["rules"] == role["rules"])
        expected = [webhook | {"namespaceSelector": narrowed}]
        await kube.until(kinds.VALIDATING_WEBHOOK, "cdi-api-validate", lambda found: found["webhooks"] == expected)
        await kube.until(
            kinds.SERVICE_ACCOUNT, "cdi-sa", lambda found: found["metadata"]["labels"]["cdi.kubevirt.io"] == ""
        )
        for kind, name in deleted:
            assert (await kube.until(kind, name))["metadata"]["ownerReferences"][0]["uid"] == resource["metadata"][
                "uid"
            ]
        await installation.event(resource, "UpdateResourceSuccess", "Deployment cdi-deployment")

        await installation.deployed()
        installation.stuck = {"cdi-uploadproxy"}
        await kube.set_status(kinds.DEPLOYMENT, "cdi-uploadproxy", readyReplicas=0)
        short = await installation.says("Degraded", "Deployment cdi-uploadproxy is not ready: 0 of 1")
        assert (short["status"]["phase"], states(short)) == ("Deployed", ["True", "False", "True"])


async def test_settings_take_effect_and_are_taken_back(installation, kube):
    await kube.create(kinds.PRIORITY_CLASS, kube.namespace, value=5)
    await kube.create(CDIConfig, "config", spec={"preallocation": True})
    tolerations = [{"key": "infra", "operator": "Exists"}]
    limit = {"containers": [{"name": "cdi-deployment", "resources": {"limits": {"memory": "1Gi"}}}]}
    async with installation.operator(proxy_tls_secret="own"):
        await installation.create(
            patch("deployment", "CDI-Deployment", {"spec": {"template": {"spec": limit}}}, "strategic"),
            flags={"api": {"V": "3", "Profile": ""}},
            infra={"nodeSelector": {"role": ""}, "tolerations": tolerations, "uploadProxyReplicas": 3},
            priorityClass=kube.namespace,
            imagePullPolicy="Always",
        )
        await installation.says("Progressing", "Secret own, the upload proxy's certificate, is not in")
        own = await kube.create(kinds.SECRET, "own", stringData={"tls.crt": "mine", "tls.key": "mine"})
        resource = await installation.deployed()

        assert resource["spec"]["config"] == {"preallocation": True}
        assert annotations(resource)["cdi.kubevirt.io/configAuthority"] == ""
        assert "customizeComponents.flags.api.Profile" in condition(resource, "SettingsIgnored")["message"]
        api, controller, proxy = [await installation.pod_spec(name) for name in COMPONENTS]
        for pod in (api, controller, proxy):
            assert (pod["nodeSelector"], pod["tolerations"]) == ({"role": ""}, tolerations)
            assert (pod["priorityClassName"], pod["containers"][0]["imagePullPolicy"]) == (kube.namespace, "Always")
        assert api["containers"][0]["args"] == ["-profile", "-v", "3"]
        assert "--worker-pull-policy=Always" in controller["containers"][0]["command"]
        assert controller["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
        assert proxy["volumes"][0]["secret"]["secretName"] == "own"
        assert (await kube.get(kinds.DEPLOYMENT, "cdi-uploadproxy"))["spec"]["replicas"] == 3

        await installation.change(
            priorityClass="absent", config={"imagePullSecrets": [{"name": "pull"}], "logVerbosity": 4}
        )
        resource = await installation.deployed()
        assert "there is no PriorityClass absent" in condition(resource, "SettingsIgnored")["message"]
        for name in COMPONENTS:
            pod = await installation.pod_spec(name)
            assert not {"nodeSelector", "tolerations", "priorityClassName"} & pod.keys()
            assert (pod["imagePullSecrets"], pod["containers"][0]["args"]) == ([{"name": "pull"}], ["-v=4"])
            limit = {"cdi-apiserver": {"memory": "256Mi"}, "cdi-uploadproxy": {"memory": "768Mi"}}.get(name)
            assert pod["containers"][0]["resources"].get("limits") == limit
        assert await kube.get(kinds.SECRET, "own") == own


async def trusted_leaf(kube):
    """Our API server's certificate, once it is known that the cluster would accept it."""
    secret = await kube.get(kinds.SECRET, "cdi-apiserver-server-cert")
    leaf = read_bundle(base64.b64decode(secret["data"]["tls.crt"]).decode())[0]
    webhook = (await kube.get(kinds.VALIDATING_WEBHOOK, "cdi-api-validate"))["webhooks"][0]["clientConfig"]
    for trusting in (webhook, (await kube.get(kinds.API_SERVICE, kinds.UPLOAD_API))["spec"]):
        if not signed_by_any(leaf, read_bundle(base64.b64decode(trusting["caBundle"]).decode())):
            raise RuntimeError("A certificate came into use before its authority was trusted")
    return leaf


async def test_bad_settings_are_named_and_hold_up_neither_renewal_nor_deletion(installation, kube):
    guarded = {"uninstallStrategy": "BlockUninstallIfWorkloadsExist"}
    async with installation.operator():
        resource = await installation.create(**guarded)
        await installation.deployed()
        first = await trusted_leaf(kube)

        misfit = patch("APIService", "*", [{"op": "replace", "path": "/spec/nothing/here", "value": 1}], "json")
        refused = patch("Deployment", "cdi-uploadproxy", {"spec": {"replicas": -1}})
        misspelt = patch("Service", "cdi-uploadproxy", {"spec": {"tpye": "NodePort"}})
        lifetimes = {"ca": {"duration": "100h"}, "server": {"duration": "1h", "renewBefore": "59m58s"}}
        await installation.change(misfit, refused, misspelt, certConfig=lifetimes, **guarded)
        await installation.says("Degraded", "patches[0] cannot be applied to APIService")
        await installation.says("Degraded", "Cannot update Deployment cdi-uploadproxy")
        await installation.says("Degraded", 'unknown field "spec.tpye"')
        await installation.event(resource, "UpdateResourceFailed", "spec.replicas")

        renewed = set()

        async def renewed_twice():
            renewed.add(await trusted_leaf(kube))
            return len(renewed - {first}) >= 2

        await eventually(renewed_twice)
        assert first.issuer not in {leaf.issuer for leaf in renewed - {first}}

        await installation.change(infra={"affinity": {"podAntiAffinity": ["no object"]}}, **guarded)
        await installation.says("Degraded", "affinity.podAntiAffinity")
        await kube.delete(CDI, "cdi")
        await kube.gone(CDI, "cdi")


async def test_a_second_resource_is_an_error_and_touches_nothing(installation, kube):
    async with installation.operator():
        await installation.create()
        await installation.deployed()
        await installation.create(name="another", infra={"deploymentReplicas": 5})
        second = await installation.says("Degraded", "Another CDI resource was there first", name="another")
        assert (second["status"]["phase"], states(second)) == ("Error", ["False", "False", "True"])
        assert "finalizers" not in second["metadata"]
        assert (await installation.event(second, "ConfigError")).type == "Warning"
        await kube.delete(CDI, "another")
        await installation.deployed()
        assert (await kube.get(kinds.DEPLOYMENT, "cdi-deployment"))["spec"]["replicas"] == 1


async def test_an_installation_in_another_namespace_is_left_alone(installation, kube, caplog):
    spec = {"group": "upload.cdi.kubevirt.io", "version": "v1beta1", "groupPriorityMinimum": 1, "versionPriority": 1}
    spec["service"] = {"name": "cdi-api", "namespace": "elsewhere"}
    await kube.create(kinds.API_SERVICE, kinds.UPLOAD_API, labels={"cdi.kubevirt.io": "cdi-api"}, spec=spec)
    await installation.create()
    async with installation.operator() as operator:
        await eventually(lambda: total(operator, "controller_runtime_reconcile_total") >= 3)
        await idle(operator)
        assert writes(operator) == 0
    assert "CDI is installed in the namespace elsewhere" in caplog.text


async def test_the_controller_starts_under_its_role_whatever_flags_it_is_given(installation, kube):
    installation.stuck = {"cdi-deployment"}  # So that the CDIConfig is the real controller's.
    async with installation.operator():
        await installation.create(flags={"controller": {"v": "x", "no-such-flag": "", "--help": ""}})
        await installation.says("Progressing", "The controller has not made CDIConfig")
    (container,) = (await installation.pod_spec("cdi-deployment"))["containers"]
    command = [word for word in container["command"][1:] if "-address=" not in word]
    command[1:1] = ["--health-address=127.0.0.1:0", f"--kubeconfig={installation.kubeconfig_of('cdi-sa')}"]

    async with program.started(*program.CDI_ASYNC, *command, *container["args"]) as controller:
        await controller.says("Started")
        await kube.until(CDIConfig, "config", lambda config: config["status"]["filesystemOverhead"])
    assert "no-such-flag" in controller.output
    assert '"error"' not in controller.output
