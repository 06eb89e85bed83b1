"""`importProxy.secretRef`: the login reaches a worker through a Secret of its own, and shows nowhere else."""

import base64
import logging

from yarl import URL

from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Event, Pod, Secret
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from tests.support.volumes import uid

POD = "importer-disk"
PASSWORD = "hunter2 :/@%41$(HOME)#"
PROXY = {"HTTPProxy": "proxy:3128", "HTTPSProxy": "https://old:gone@proxy", "noProxy": ".local", "secretRef": "login"}


def secret_name(pod):
    return pod["spec"]["containers"][0]["envFrom"][0]["secretRef"]["name"]


async def proxies(kube, pod):
    secret = await kube.until(Secret, secret_name(pod))
    assert [owner["uid"] for owner in secret["metadata"]["ownerReferences"]] == [uid(pod)]
    urls = {name: URL(base64.b64decode(value).decode()) for name, value in secret["data"].items()}
    return {name: (str(url.origin()), url.user, url.password) for name, url in urls.items()}


async def test_the_login_reaches_only_the_workers_secret_and_a_corrected_one_is_taken_up(volumes, caplog):
    caplog.set_level(logging.DEBUG, "cdi_async")
    kube, home = volumes.kube, volumes.home
    await volumes.configure({"importProxy": PROXY})

    async def store(**keys):
        await home.patch(Secret, "login", {"stringData": keys})
        version = (await home.get(Secret, "login"))["metadata"]["resourceVersion"]
        await kube.patch(CDIConfig, "config", {"status": {"importProxy": {"secretVersion": version}}})

    async with volumes.running():
        await volumes.data_volume("blank", {"blank": {}})
        assert "envFrom" not in (await kube.until(Pod, "importer-blank"))["spec"]["containers"][0]
        await volumes.data_volume("disk")
        named = f"Secret {home.namespace}/login, named by importProxy.secretRef,"
        await volumes.says("disk", "Running", "ErrStartingPod", f"{named} does not exist")
        await home.create(Secret, "login")
        await store(username="\ufeffann@example.com\r\n")
        await volumes.says("disk", "Running", "ErrStartingPod", f"{named} lacks the key")

        await store(password="mistyped")
        first = await volumes.kubelet.released(POD)
        await volumes.kubelet.crash(POD, "The proxy answered 407")
        await store(password=f"{PASSWORD}\n")
        pod = await volumes.kubelet.replaced(first)
        expected = {
            "http_proxy": ("http://proxy:3128", "ann@example.com", PASSWORD),
            "https_proxy": ("https://proxy", "ann@example.com", PASSWORD),
        }
        assert await proxies(kube, pod) == expected
        assert {each["name"] for each in pod["spec"]["containers"][0]["env"]} == {"no_proxy", "CDI_JOB"}
        await kube.gone(Secret, secret_name(first))

        await kube.delete(Secret, secret_name(pod))
        await volumes.kubelet.crash(POD, "Interrupted")
        assert await proxies(kube, pod) == expected

    shown = [await kube.list(kind) for kind in (Pod, Claim, DataVolume, Event, CDIConfig)]
    assert "hunter2" not in str([shown, [vars(each) for each in caplog.records]])
