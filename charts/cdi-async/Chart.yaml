apiVersion: v2
name: cdi-async
description: Imports, uploads and clones virtual machine disks into Kubernetes volumes, with the API of KubeVirt's CDI
type: application
version: 0.2.0
appVersion: 0.2.0
# Objects that upstream CDI accepted stay writable only with validation ratcheting.
kubeVersion: ">=1.30.0-0"
keywords: [kubevirt, cdi, storage, virtualization]
