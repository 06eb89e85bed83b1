#!/bin/bash
# Install what the end-to-end tests need and PATH lacks. Debian's packages go through apt-get (as root), and
# conda-forge's into the cache directory, where the tests look for them. A second run does nothing.
set -euo pipefail
CACHE=${CDI_E2E_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cdi-async-e2e}
PATH=$PATH:/usr/sbin:/sbin:$CACHE/tools/bin

missing=()
for package in buildah containerd containernetworking-plugins curl e2fsprogs gcc iproute2 iptables libc6-dev \
  libnbd0 mmdebstrap nbdkit qemu-utils runc; do
  [ "$(dpkg-query -W -f '${db:Status-Status}' $package 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
  apt-get update -q
  DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends "${missing[@]}"
fi

for program in coredns etcd helm kube{adm,ctl,let,-apiserver,-controller-manager,-proxy,-scheduler}; do
  command -v "$program" >/dev/null && continue
  command -v micromamba >/dev/null || { echo "$0: $program is missing; install it, or micromamba" >&2; exit 1; }
  micromamba create -y -q -p "$CACHE/tools" --override-channels -c conda-forge \
    'kubernetes-server=1.34' 'kubernetes-node=1.34' 'kubernetes-client=1.34' 'etcd=3.4' coredns kubernetes-helm
  break
done

# The servers that the tests use. Debian's are unpacked, not installed: that would start them on the host.
for program in sbin/nginx bin/docker-registry bin/prometheus; do
  [ -x "$CACHE/servers/debian/usr/$program" ] && continue
  mkdir -p "$CACHE/servers/debian"
  (
    cd "$CACHE/servers"
    apt-get download -q "${program#*/}" || { apt-get update -q && apt-get download -q "${program#*/}"; }
    for package in *.deb; do dpkg-deb --extract "$package" debian && rm "$package"; done
  )
done
if [ ! -x "$CACHE/servers/conda/bin/weed" ]; then
  command -v micromamba >/dev/null || { echo "$0: seaweedfs comes from conda-forge; install micromamba" >&2; exit 1; }
  micromamba create -y -q -p "$CACHE/servers/conda" --override-channels -c conda-forge seaweedfs
fi
