"""A scripted vSphere with one machine, and the real nbdkit serving files in place of VMware's library."""

import hashlib
import json
import shutil
import ssl
import sys
import uuid
from contextlib import asynccontextmanager
from xml.etree import ElementTree

from aiohttp import web

from tests.support.disks import MIB
from tests.support.ovirt import listening, server_context

USER, PASSWORD = "administrator@vsphere.local", "p&ss <wörd> $1"
INSTANCE_UUID, BIOS_UUID = "50aa0000-instance", "42bb0000-bios"
BASE_FILE = "[data store] vm/snapshot-0.vmdk"

_PAGE_BYTES = 2 * MIB  # Of the disk, for each answer about changes.
_VERSIONS = (
    '<namespaces version="1.0"><namespace><name>urn:vim25</name><version>7.0.3.0</version></namespace></namespaces>'
)
_ENVELOPE = (
    '<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/" '
    'xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"><s:Body>{}</s:Body></s:Envelope>'
)

_NBDKIT = """#!{python} -IS
import json, os, sys
plugin = sys.argv.index("vddk")
options, settings = sys.argv[1:plugin], dict(each.split("=", 1) for each in sys.argv[plugin + 1:])
password = os.read(-int(settings["password"]), 1000).decode()
with open({record!r}, "w") as record:
    json.dump(dict(pid=os.getpid(), seen=[sys.argv, dict(os.environ)], settings=settings, password=password), record)
print("nbdkit: debug: VMware VixDiskLib (8.0.3) Release build-1")
print("nbdkit: vddk[1]: debug: DISKLIB-LINK  : Opened 'vpxa-nfcssl://[a@b] vm.vmdk@esx1.test:902' (0xa): custom")
print("nbdkit: debug: a careless library says", password, flush=True)
disk = os.path.join({disks!r}, settings["file"].rpartition("/")[2])
os.execv({real!r}, [{real!r}, *options, *{filters!r}, "file", "file=" + disk, "retries=0", *{more!r}])
"""


def stand_in_for_vddk(directory, disks, filters=(), settings=()):
    """Put an `nbdkit` in the directory that notes how it was run, and has the real one serve the file in `disks`."""
    real = shutil.which("nbdkit", path="/usr/bin:/usr/sbin:/usr/local/bin:/usr/local/sbin")
    assert real, "Install nbdkit"
    (directory / "vmware-vix-disklib-distrib").mkdir(parents=True, exist_ok=True)
    values = {"record": str(directory / "run.json"), "disks": str(disks), "real": real, "more": list(settings)}
    script = _NBDKIT.format(python=sys.executable, filters=[f"--filter={each}" for each in filters], **values)
    (directory / "nbdkit").write_text(script)
    (directory / "nbdkit").chmod(0o755)


def last_run(directory):
    return json.loads((directory / "run.json").read_text())


def change_id(number):
    return f"52 de c0 d9 b9 43 9d 10-61 d5 4c 1b e9 7b 65 63/{number}"


class FaultError(Exception):
    """Its arguments are the fault's type, its message and its fields."""


class Vsphere:
    """The machine has the snapshots of a `Chain`, from number `oldest` on, and one more disk."""

    def __init__(self, snapshots, thumbprint):
        self.snapshots, self.thumbprint = snapshots, thumbprint
        self.url = ""
        self.oldest = 0
        self.tracks_changes = self.may_read_changes = self.may_read_machine = True
        self.sessions, self.requests = set(), 0

    async def handle(self, request):
        self.requests += 1
        if request.path == "/sdk/vimServiceVersions.xml":
            return web.Response(text=_VERSIONS)
        call = ElementTree.fromstring(await request.read()).find("{*}Body/*")
        name = call.tag.partition("}")[2]
        arguments = {each.tag.partition("}")[2]: each.text for each in call.iterfind(".//*")}
        response = web.Response(content_type="text/xml")
        try:
            result = self._call(name, arguments, request.cookies.get("vmware_soap_session"), response)
            response.text = _ENVELOPE.format(f'<{name}Response xmlns="urn:vim25">{result}</{name}Response>')
        except FaultError as error:
            kind, message, fields = error.args
            detail = f'<detail><{kind}Fault xmlns="urn:vim25" xsi:type="{kind}">{fields}</{kind}Fault></detail>'
            text = (
                f"<s:Fault><faultcode>ServerFaultCode</faultcode><faultstring>{message}</faultstring>{detail}</s:Fault>"
            )
            response.set_status(500)
            response.text = _ENVELOPE.format(text)
        return response

    def _call(self, name, arguments, session, response):
        match name:
            case "RetrieveServiceContent":
                sessions = '<sessionManager type="SessionManager">s</sessionManager>'
                collector = '<propertyCollector type="PropertyCollector">p</propertyCollector>'
                return f'<returnval>{collector}{sessions}<searchIndex type="SearchIndex">i</searchIndex></returnval>'
            case "Login" if (arguments["userName"], arguments["password"]) == (USER, PASSWORD):
                self.sessions.add(session := uuid.uuid4().hex)
                response.set_cookie("vmware_soap_session", session)
                return f"<returnval><key>{session}</key></returnval>"
            case "Login":
                raise FaultError("InvalidLogin", "Incorrect user name or password.", "")
            case _ if session not in self.sessions:
                raise FaultError("NotAuthenticated", "The session is not authenticated.", "")
            case "Logout":
                self.sessions.remove(session)
                return ""
            case "FindByUuid":
                found = arguments["uuid"] == (INSTANCE_UUID if arguments["instanceUuid"] == "true" else BIOS_UUID)
                return '<returnval type="VirtualMachine">vm-7</returnval>' if found else ""
            case "RetrievePropertiesEx":
                owner = f'<obj type="{arguments["type"]}">{arguments["obj"]}</obj>'
                found = self._property(arguments["obj"], arguments["pathSet"])
                return f"<returnval><objects>{owner}{found}</objects></returnval>"
            case "QueryChangedDiskAreas":
                return self._changes(**arguments)
        raise AssertionError(name)

    def _property(self, owner, path):
        if not self.may_read_machine:
            denial = '<fault xsi:type="NoPermission"><privilegeId>System.Read</privilegeId></fault>'
            return f"<missingSet><path>{path}</path><fault>{denial}</fault></missingSet>"
        if path == "snapshot":
            kind, value = "VirtualMachineSnapshotInfo", self._tree("rootSnapshotList", self.oldest)
        else:
            assert path == "config.hardware.device"
            number = len(self.snapshots) - 1 if owner == "vm-7" else _number(owner)
            kind, value = "ArrayOfVirtualDevice", self._disks(number)
        return f'<propSet><name>{path}</name><val xsi:type="{kind}">{value}</val></propSet>' if value else ""

    def _tree(self, tag, number):
        if number >= len(self.snapshots):
            return ""
        node = f'<snapshot type="VirtualMachineSnapshot">snapshot-{number}</snapshot><name>take {number // 2}</name>'
        return f"<{tag}>{node}{self._tree('childSnapshotList', number + 1)}</{tag}>"

    def _backing(self, tag, number):
        fields = f"<fileName>[data store] vm/snapshot-{number}.vmdk</fileName>"
        fields += f"<changeId>{change_id(number)}</changeId>" if self.tracks_changes else ""
        fields += self._backing("parent", number - 1) if number else ""
        return f'<{tag} xsi:type="VirtualDiskFlatVer2BackingInfo">{fields}</{tag}>'

    def _disks(self, number):
        other = (
            '<backing xsi:type="VirtualDiskFlatVer2BackingInfo"><fileName>[data store] other.vmdk</fileName></backing>'
        )
        size = self.snapshots[number].flat.stat().st_size
        return '<VirtualDevice xsi:type="VirtualCdrom"><key>3000</key></VirtualDevice>' + "".join(
            f'<VirtualDevice xsi:type="VirtualDisk"><key>{key}</key>{backing}'
            f"<capacityInBytes>{size}</capacityInBytes><diskObjectId>7-{key}</diskObjectId></VirtualDevice>"
            for key, backing in ((2000, other), (2001, self._backing("backing", number)))
        )

    def _changes(self, **asked):
        if not self.may_read_changes:
            raise FaultError(
                "NoPermission", "Denied.", "<privilegeId>VirtualMachine.Provisioning.DiskRandomRead</privilegeId>"
            )
        if not self.tracks_changes:
            raise FaultError("FileFault", "Error caused by file vm.vmdk", "<file>vm.vmdk</file>")
        assert asked["deviceKey"] == "2001"
        since = self.snapshots[int(asked["changeId"].rpartition("/")[2]) + 1 : _number(asked["snapshot"]) + 1]
        start = int(asked["startOffset"])
        end = min(start + _PAGE_BYTES, since[-1].flat.stat().st_size)
        spans = sorted((max(start, at), min(end, at + length)) for each in since for at, length in each.changes)
        areas = "".join(
            f"<changedArea><start>{a}</start><length>{b - a}</length></changedArea>" for a, b in spans if b > a
        )
        return f"<returnval><startOffset>{start}</startOffset><length>{end - start}</length>{areas}</returnval>"


def _number(snapshot):
    return int(snapshot.removeprefix("snapshot-"))


def thumbprint_of(certificate, algorithm="sha1"):
    return hashlib.new(algorithm, ssl.PEM_cert_to_DER_cert(certificate.read_text())).digest().hex(":").upper()


@asynccontextmanager
async def running_vsphere(snapshots, certificate, key, host="127.0.0.1"):
    vsphere = Vsphere(snapshots, thumbprint_of(certificate))
    async with listening(vsphere.handle, host, server_context(certificate, key)) as url:
        vsphere.url = f"{url}/sdk"
        yield vsphere
