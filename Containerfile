# The one image of the operator, the controller, the servers and the workers.
# BASE must be Debian with Python 3.11 or later.
ARG BASE=docker.io/library/python:3.13-slim

# Only a change to the dependencies, not every edit of pyproject.toml, installs them again.
FROM ${BASE} AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; p = tomllib.load(open('/pyproject.toml', 'rb')); \
print(*p['project']['dependencies'], sep='\n', file=open('/run.txt', 'w')); \
print(*p['build-system']['requires'], sep='\n', file=open('/build.txt', 'w'))"

FROM ${BASE} AS dependencies
# The static busybox is copied into users' images when the node pulls them, so it can need none of our libraries.
RUN apt-get update \
    && apt-get install -y --no-install-recommends qemu-utils busybox-static \
    && rm -rf /var/lib/apt/lists/* \
    && { [ -e /usr/bin/busybox ] || ln /bin/busybox /usr/bin/busybox; }
COPY --from=requirements /run.txt /tmp/
# The root is read-only at run time, so what is not compiled here is compiled on every start. The official Python
# images ship their standard library without bytecode.
RUN python -m venv --without-pip /opt/cdi-async \
    && python -m pip --python /opt/cdi-async/bin/python install --no-cache-dir -r /tmp/run.txt \
    && python -m compileall -q -x '/(site-packages|tests?|lib2to3|idlelib)/' \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && rm /tmp/run.txt

FROM dependencies AS build
COPY --from=requirements /build.txt /tmp/
RUN python -m pip --python /opt/cdi-async/bin/python install --no-cache-dir -r /tmp/build.txt
COPY . /src
RUN python -m pip --python /opt/cdi-async/bin/python install --no-cache-dir --no-index --no-deps \
    --no-build-isolation --prefix /installed /src
# Process 1 loses a signal for which it has no handler yet, unless that is blocked. The program unblocks it when ready.
RUN sed -i '1c #!/usr/bin/env -S --block-signal=TERM /opt/cdi-async/bin/python' /installed/bin/cdi-async

# Debian has nbdkit's VDDK plugin only in trixie's contrib and, like VDDK itself, only for amd64. It needs nothing but
# the C library and loads in an older nbdkit too, so it is unpacked here, whatever release BASE is.
FROM ${BASE} AS vddk-plugin
RUN mkdir /plugin && if [ "$(dpkg --print-architecture)" = amd64 ]; then \
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -v -m 1 security) \
    && rm -f /etc/apt/sources.list.d/* && echo "deb $mirror trixie contrib" >/etc/apt/sources.list \
    && apt-get update && cd /tmp && apt-get download nbdkit-plugin-vddk && dpkg-deb --extract ./*.deb /plugin; fi

FROM dependencies
RUN apt-get update && apt-get install -y --no-install-recommends nbdkit libnbd0 && rm -rf /var/lib/apt/lists/*
COPY --from=vddk-plugin /plugin /
COPY --from=build /installed /opt/cdi-async
# Numeric, so that the kubelet can tell that it is not root. 107 is the user that KubeVirt runs QEMU as.
USER 107:107
ENV PATH=/opt/cdi-async/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
ENTRYPOINT ["cdi-async"]
LABEL org.opencontainers.image.title=cdi-async org.opencontainers.image.licenses=Apache-2.0
