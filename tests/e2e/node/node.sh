#!/bin/bash
# A real Kubernetes cluster for end-to-end tests. Each node lives in its own
# network, mount, pid, ipc, uts and cgroup namespaces and has no route out.
#
#   node.sh up DIR            start it; DIR must be new or empty
#   node.sh join DIR          add a second node, whose own DIR is DIR/second
#   node.sh exec DIR CMD...   run CMD on the node, with KUBECONFIG set
#   node.sh load DIR OCI_DIR  import the image in an OCI layout
#   node.sh down DIR          stop it and delete DIR (logs: DIR/log/*.log)
#
# Needs root and, on PATH, what ../install-tools.sh installs.
set -euo pipefail

FIRST_IP=10.244.0.1 SECOND_IP=10.244.1.1 PODS=10.244.0.0/16 SERVICES=10.96.0.0/16
CNI_BIN=${CNI_BIN:-/usr/lib/cni}

die() { echo "node.sh: $*" >&2; exit 1; }
[ $# -ge 2 ] || die "usage: $0 up|join|exec|load|down DIR [ARG...]"
ACTION=$1 DIR=$(realpath -m "$2") SELF=$(realpath "$0")
shift 2
NODE=node IP=$FIRST_IP FIRST_DIR=$DIR

# Print the host pid of the init of the node in a directory. Its start time guards against pid reuse.
init_pid() {
  local pid started
  [ -f "$1/pid" ] && read -r pid started <"$1/pid" &&
    [ "$(cut -d' ' -f22 "/proc/$pid/stat" 2>/dev/null)" = "$started" ] && echo "$pid"
}

# Retry a command for at most two minutes, or until a daemon has died.
await() {
  local end=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    [ ! -s "$DIR/died" ] || die "exited: $(xargs <"$DIR/died"); see $DIR/log"
    [ $SECONDS -lt $end ] || die "timed out: $*"
    sleep 0.3
  done
}

has_cgroup_v2() { [ -f /sys/fs/cgroup/cgroup.controllers ]; }

# One new cgroup per hierarchy, below the caller's own, so the caller's limits still apply.
make_cgroups_v1() {
  local name path cgroup
  while IFS=: read -r _ name path; do
    name=${name#name=}
    cgroup=/sys/fs/cgroup/${name:-unified}${path%/}/cdi-async-node-$$
    [ -d "${cgroup%/*}" ] || continue
    mkdir "$cgroup" && echo "$cgroup" >>"$DIR/cgroups"
    [ "$name" != cpuset ] || for name in cpus mems; do
      cat "$cgroup/../cpuset.$name" >"$cgroup/cpuset.$name"
    done
  done </proc/$$/cgroup
}

# A cgroup that holds processes, as the caller's does, cannot hand controllers down. So the
# new one goes below the nearest ancestor that already hands down what the kubelet needs.
make_cgroup_v2() {
  local parent
  parent=$(realpath "/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/$$/cgroup)")
  until [ "$(grep -owE 'cpu|memory|pids' "$parent/cgroup.subtree_control" | wc -l)" = 3 ]; do
    [ "$parent" != /sys/fs/cgroup ] ||
      die "no cgroup hands down cpu, memory and pids; run this under: systemd-run --scope -p Delegate=yes"
    parent=${parent%/*}
  done
  mkdir -p "$parent/cdi-async-node-$$/init"
  echo "$parent/cdi-async-node-$$" >"$DIR/cgroups"
}

# Start a node in DIR, with one of the two inits below.
boot() {
  local tool cgroup
  for tool in etcd kube{adm,ctl,let,-apiserver,-controller-manager,-scheduler,-proxy} \
    coredns containerd ctr runc iptables ip gcc "$CNI_BIN/bridge"; do
    command -v "$tool" >/dev/null || die "$tool not found"
  done
  # The node hides /run and /var/{lib,log}; DIR also holds a unix socket (108-byte limit).
  [[ $DIR =~ ^[A-Za-z0-9/._-]{2,70}$ && ! $DIR/ =~ ^/(run|var/lib|var/log)/ ]] ||
    die "DIR must be a plain path of at most 70 characters, outside /run, /var/lib and /var/log"
  [ -z "$(ls -A "$DIR" 2>/dev/null)" ] || die "$DIR is not empty"
  mkdir -p "$DIR"

  if has_cgroup_v2; then make_cgroup_v2; else make_cgroups_v1; fi
  mkdir -p "$DIR"/{etc/cni,lib,log,pause}
  (
    while read -r cgroup; do echo $BASHPID >"$cgroup/cgroup.procs"; done <"$DIR/cgroups"
    # A clean environment: proxy variables and the like must not reach the daemons.
    exec env -i -C / PATH="$PATH" CNI_BIN="$CNI_BIN" HOME="$DIR" setsid \
      unshare --cgroup "$SELF" _enter "$DIR" "$1"
  ) </dev/null >"$DIR/log/init.log" 2>&1 &
  until [ -e "$DIR/ready" ]; do
    kill -0 $! 2>/dev/null || { tail "$DIR/log/init.log" >&2; die "failed; clean up with: $0 down $DIR"; }
    sleep 0.2
  done
  echo "node.sh: ready in ${SECONDS}s"
}

up() { boot _init; }

join() {
  init_pid "$DIR" >/dev/null || die "no cluster is running in $DIR"
  DIR=$DIR/second
  boot _init_second
}

# The node's cgroup is the root of the namespace by now. On v2, no process may stay in it.
_enter() {
  if has_cgroup_v2; then echo $$ >"$(<"$DIR/cgroups")/init/cgroup.procs"; fi
  exec unshare --net --mount --pid --ipc --uts --fork --kill-child "$SELF" "$1" "$DIR"
}

# Mounted from inside the cgroup namespace, each hierarchy shows only our subtree.
mount_sys() {
  local name version=1
  if has_cgroup_v2; then version=2; fi
  umount -l /sys
  mount -t sysfs -o ro sysfs /sys
  if [ $version = 2 ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    sed -E 's/\w+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
    return
  fi
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  for name in $(cut -d/ -f5 "$DIR/cgroups"); do
    mkdir "/sys/fs/cgroup/$name"
    case $name in
      unified) mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified ;;
      systemd) mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd ;;
      *) mount -t cgroup -o "$name" cgroup "/sys/fs/cgroup/$name" ;;
    esac
  done
}

isolate() {
  local stat name setting
  read -ra stat </proc/self/stat # still the host's /proc, so this is the host pid
  echo "${stat[0]} ${stat[21]}" >"$DIR/pid"
  hostname $NODE
  mount -t proc proc /proc
  mount -t tmpfs -o mode=755 tmpfs /run
  mount --bind "$DIR/lib" /var/lib
  mount --bind "$DIR/log" /var/log
  mount_sys

  # Only net.* stays writable. The kubelet insists on six machine-wide settings:
  # it gets plain files that already hold the values it wants.
  mount --bind /proc/sys/net /proc/sys/net
  mount --rbind /proc/sys /proc/sys
  mount -o remount,bind,ro /proc/sys
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${setting%=*}
    echo "${setting#*=}" >"$DIR/etc/${name##*/}"
    mount --bind "$DIR/etc/${name##*/}" "/proc/sys/$name"
  done

  printf 'nameserver %s\nsearch svc.cluster.local cluster.local\n' $FIRST_IP >"$DIR/etc/resolv.conf"
  printf '127.0.0.1 localhost\n%s node\n%s second\n' $FIRST_IP $SECOND_IP >"$DIR/etc/hosts"
  for name in resolv.conf hosts; do mount --bind "$DIR/etc/$name" "/etc/$name"; done
  mount --make-rshared / # shared with Pods only: unshare has already cut us off from the host

  # The Pod bridge carries the node's address. A fixed MAC keeps it stable as Pods come and go.
  ip link set lo up
  ip link add cni0 address 02:00:00:00:00:01 type bridge
  ip addr add $IP/24 dev cni0
  ip link set cni0 up
  ip route add $SERVICES dev cni0 # lets the node dial ClusterIPs with no default route
  echo 1 >/proc/sys/net/ipv4/ip_forward
  echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
}

configure_node() {
  cat >etc/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"] # it would create /opt/containerd
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  restrict_oom_score_adj = true # works without CAP_SYS_RESOURCE
  device_ownership_from_security_context = true # Block volumes in non-root Pods
  cni = { bin_dir = "$CNI_BIN", conf_dir = "$DIR/etc/cni" }
END
  cat >etc/cni/10-bridge.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "${IP%.1}.0/24"}}]}
END
  cat >etc/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $FIRST_DIR/pki/ca.crt}}
cgroupDriver: cgroupfs
clusterDNS: [$FIRST_IP]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
# With no registry a collected image is gone for good, and the disk is not ours alone.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 100Mi, imagefs.available: 100Mi}
END
}

configure_control_plane() {
  cat >etc/Corefile <<END
cluster.local {
  bind $IP
  kubernetes cluster.local {
    kubeconfig $KUBECONFIG kubernetes-super-admin@kubernetes
  }
}
. {
  bind $IP
  template ANY ANY {
    rcode NXDOMAIN
  }
}
END
  kubeadm_phase certs all --service-cidr $SERVICES
  kubeadm_phase kubeconfig all --kubeconfig-dir "$DIR/etc" --node-name $NODE
}

# Without --kubernetes-version, kubeadm asks the internet for the latest release.
kubeadm_phase() {
  kubeadm init phase "$@" --cert-dir "$FIRST_DIR/pki" --apiserver-advertise-address $FIRST_IP \
    --kubernetes-version "$(kubeadm version -o short)"
}

# The sandbox image: one static program that reaps children and waits for SIGTERM.
pause_image() (
  cd pause
  gcc -static -Os -s -o pause -xc - <<END
#include <signal.h>
#include <unistd.h>
static void quit(int sig) { _exit(0); }
int main(void) { signal(SIGTERM, quit); signal(SIGCHLD, SIG_IGN); for (;;) pause(); }
END
  tar -cf layer.tar pause
  cat >config.json <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)", "config": {"Entrypoint": ["/pause"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -c1-64)"]}}
END
  echo '[{"Config": "config.json", "RepoTags": ["localhost/pause:1"], "Layers": ["layer.tar"]}]' >manifest.json
  tar -c manifest.json config.json layer.tar | ctr -n k8s.io images import -
)

start() { { "$@" >"log/$1.log" 2>&1 || true; echo "$1" >>died; } & }

# The arguments are for the kubelet.
start_node_agents() {
  start kubelet --config etc/kubelet.yaml --kubeconfig etc/kubelet.conf --node-ip $IP --root-dir "$DIR/kubelet" "$@"
  start kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr $PODS --proxy-mode iptables --oom-score-adj 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
    --conntrack-max-per-core 0 # any other value resizes the machine-wide table
}

# Pid 1 of the first node. When it dies the kernel kills everything else and drops the mounts.
_init() {
  [ $$ = 1 ] || die "_init is internal"
  isolate
  cd "$DIR"
  export KUBECONFIG=$DIR/etc/super-admin.conf
  # Without frequent progress reports from etcd, quiet watches get no bookmarks.
  start etcd --data-dir etcd --unsafe-no-fsync --experimental-watch-progress-notify-interval 5s \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  configure_node
  configure_control_plane
  start containerd --config etc/containerd.toml
  start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $IP \
    --service-cluster-ip-range $SERVICES --allow-privileged --authorization-mode Node,RBAC \
    --tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
    --client-ca-file pki/ca.crt --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file pki/sa.pub --service-account-signing-key-file pki/sa.key \
    --kubelet-client-certificate pki/apiserver-kubelet-client.crt \
    --kubelet-client-key pki/apiserver-kubelet-client.key \
    --proxy-client-cert-file pki/front-proxy-client.crt --proxy-client-key-file pki/front-proxy-client.key \
    --requestheader-client-ca-file pki/front-proxy-ca.crt --requestheader-allowed-names front-proxy-client \
    --requestheader-username-headers X-Remote-User --requestheader-group-headers X-Remote-Group \
    --requestheader-extra-headers-prefix X-Remote-Extra-
  await ctr version
  pause_image
  await kubectl get --raw /readyz
  # kubeadm puts the API server's kubelet client in this group; logs and exec need it bound.
  kubectl create clusterrolebinding admins --clusterrole cluster-admin --group kubeadm:cluster-admins
  start kube-controller-manager --kubeconfig etc/controller-manager.conf --leader-elect=false \
    --secure-port 0 --use-service-account-credentials --root-ca-file pki/ca.crt \
    --service-account-private-key-file pki/sa.key --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
  start kube-scheduler --kubeconfig etc/scheduler.conf --leader-elect=false --secure-port 0
  start_node_agents
  start coredns -conf etc/Corefile
  await kubectl wait node/$NODE --for condition=Ready --timeout 5s
  await kubectl get serviceaccount/default configmap/kube-root-ca.crt
  await sh -c "kubectl get node/$NODE -o jsonpath='taints={.spec.taints}' | grep -x taints="
  await getent hosts kubernetes.default.svc.cluster.local
  await timeout 2 kubectl --server "https://${SERVICES%0/*}1" get --raw /readyz
  touch ready
  wait
}

# Pid 1 of the second node. A veth pair joins it to the first, and each routes the other's Pods.
_init_second() {
  [ $$ = 1 ] || die "_init_second is internal"
  NODE=second IP=$SECOND_IP FIRST_DIR=${DIR%/*}
  local first
  first=/proc/$(init_pid "$FIRST_DIR")/ns/net
  ip link add first type veth peer name second netns "$first"
  nsenter --net="$first" ip link set second up
  nsenter --net="$first" ip route add ${IP%.1}.0/24 via $IP dev second onlink
  isolate
  ip link set first up
  ip route add ${FIRST_IP%.1}.0/24 via $FIRST_IP dev first onlink
  cd "$DIR"
  cp "$FIRST_DIR/etc/super-admin.conf" etc
  export KUBECONFIG=$DIR/etc/super-admin.conf
  configure_node
  kubeadm_phase kubeconfig kubelet --kubeconfig-dir "$DIR/etc" --node-name $NODE
  start containerd --config etc/containerd.toml
  await ctr version
  pause_image
  kubectl delete node/$NODE --ignore-not-found # an earlier one, which would still count as Ready
  # Only Pods that cannot run on the first node come here.
  start_node_agents --register-with-taints second:PreferNoSchedule
  await sh -c "kubectl get node/$NODE -o jsonpath='{.spec.taints[*].key}' | grep -x second"
  await kubectl wait node/$NODE --for condition=Ready --timeout 5s
  await timeout 2 kubectl --server "https://${SERVICES%0/*}1" get --raw /readyz
  touch ready
  wait
}

on_node() {
  local pid
  pid=$(init_pid "$DIR") || die "no cluster is running in $DIR"
  exec nsenter --target "$pid" --net --mount --pid --ipc --uts \
    env -C "$PWD" KUBECONFIG="$DIR/etc/super-admin.conf" KUBECACHEDIR="$DIR/.kube/cache" "$@"
}

down() {
  local pid cgroup loop file
  [ -e "$DIR" ] || return 0
  [ -f "$DIR/cgroups" ] || die "$DIR was not made by this script"
  "$SELF" down "$DIR/second"
  if pid=$(init_pid "$DIR"); then kill -KILL "$pid"; fi
  rm -f "$DIR/died"
  # A cgroup can be removed only once it is empty, so this also waits for every process.
  while read -r cgroup; do
    [ ! -d "$cgroup" ] || await find "$cgroup" -depth -type d -exec rmdir {} +
  done <"$DIR/cgroups"
  # Loop devices belong to no namespace. Detach those backed by a file under DIR, and the
  # second one that the kubelet stacks on each Block volume (-j finds it by inode).
  for loop in $({
    losetup -ln -O NAME,BACK-FILE | awk -v dir="$DIR/" 'index($2, dir) == 1 {print $1}'
    # Those attached on the node may show another path, now that its mounts are gone.
    for file in "$DIR"/provisioned/*; do losetup -n -O NAME -j "$file"; done
  } | sort -u); do
    losetup -d $(losetup -n -O NAME -j "$loop") "$loop"
  done
  rm -rf --one-file-system "$DIR"
}

case $ACTION in
  up | join | down | _enter | _init | _init_second) $ACTION "$@" ;;
  exec) [ $# -ge 1 ] || die "exec needs a command"; on_node "$@" ;;
  load) tar -C "${1:?load needs an OCI layout}" -c . | on_node ctr -n k8s.io images import - ;;
  *) die "unknown action: $ACTION" ;;
esac
