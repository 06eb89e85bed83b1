"""Enforces NetworkPolicies on the first node, whose network plugin does not, with iptables in the node's namespace.

As with a real plugin, the node itself reaches every pod, and a new pod has no network until it has been seen.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

PODS = "10.244.0.0/24"
_HOOKS = ("FORWARD", "INPUT")
_CHAINS = ("POLICIES", "POLICIES-Egress", "POLICIES-Ingress")


def _selects(selector, item):
    labels = item["metadata"].get("labels", {})
    wanted = [(key, [value]) for key, value in selector.get("matchLabels", {}).items()]
    for each in selector.get("matchExpressions", ()):
        assert each["operator"] == "In", "only In is understood"
        wanted.append((each["key"], each["values"]))
    return all(labels.get(key) in values for key, values in wanted)


class _Snapshot:
    def __init__(self, node):
        found = node.list("pods,namespaces,networkpolicies", "--all-namespaces")
        self._namespaces = {each["metadata"]["name"]: each for each in found if each["kind"] == "Namespace"}
        self._policies = [each for each in found if each["kind"] == "NetworkPolicy"]
        pods = (each for each in found if each["kind"] == "Pod" and each["status"]["phase"] in ("Pending", "Running"))
        self.pods = {pod["status"]["podIP"]: pod for pod in pods if "podIP" in pod["status"]}

    def allowed(self, pod, direction):
        """Pairs of a peer's address and iptables' words for a port."""
        namespace = pod["metadata"]["namespace"]
        specs = (each["spec"] for each in self._policies if each["metadata"]["namespace"] == namespace)
        isolating = [spec for spec in specs if direction in spec["policyTypes"] and _selects(spec["podSelector"], pod)]
        for rule in [rule for spec in isolating for rule in spec.get(direction.lower(), ())] if isolating else [{}]:
            ports = [f"-p {each['protocol']} --dport {each['port']}" for each in rule.get("ports", ())]
            peers = rule.get("to") or rule.get("from") or [{"ipBlock": {"cidr": "0.0.0.0/0"}}]
            addresses = (address for peer in peers for address in self._addresses(peer, namespace))
            yield from ((address, port) for address in addresses for port in ports or [""])

    def _addresses(self, peer, home):
        if "ipBlock" in peer:
            return [peer["ipBlock"]["cidr"]]
        selector = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": home}})
        namespaces = {name for name, each in self._namespaces.items() if _selects(selector, each)}
        inside = ((address, pod) for address, pod in self.pods.items() if pod["metadata"]["namespace"] in namespaces)
        return [address for address, pod in inside if _selects(peer.get("podSelector", {}), pod)]


def _rules(node):
    snapshot = _Snapshot(node)
    lines = [f":{chain} - [0:0]" for chain in _CHAINS]
    lines.append("-A POLICIES -m conntrack --ctstate ESTABLISHED,RELATED -j RETURN")
    lines.append(f"-A POLICIES -s {node.address} -j RETURN")
    for direction, own, other in (("Egress", "-s", "-d"), ("Ingress", "-d", "-s")):
        chain = f"POLICIES-{direction}"
        lines += [f"-A POLICIES {own} {PODS} -j {chain}", f"-A {chain} {own} {node.address} -j RETURN"]
        for address, pod in snapshot.pods.items():
            allowed = snapshot.allowed(pod, direction)
            lines += [f"-A {chain} {own} {address} {other} {peer} {port} -j RETURN" for peer, port in allowed]
        lines.append(f"-A {chain} -j DROP")
    return "\n".join(("*filter", *lines, "COMMIT", ""))


def _remove(node):
    for hook in _HOOKS:
        node.run("iptables", "--wait", "-D", hook, "-j", "POLICIES", check=False)


@contextmanager
def enforcing(node):
    """Follow the cluster's pods and policies for the length of the block."""
    ending = threading.Event()

    def update(applied):
        if (rules := _rules(node)) != applied:
            node.run("iptables-restore", "--wait", "--noflush", stdin=rules)
        return rules

    def follow(applied):
        while not ending.wait(0.5):
            applied = update(applied)

    _remove(node)
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(follow, update(None))
        try:
            for hook in _HOOKS:
                node.run("iptables", "--wait", "-I", hook, "-j", "POLICIES")
            yield
        finally:
            ending.set()
            _remove(node)
            following.result()
