"""The CEL rules by which the API server refuses a wrong manifest. Each function adds them to one kind's schema.

Scripts match on CDI's messages, so each of ours begins with the same words.
"""

from cdi_async.api.cel import (
    add_rule,
    fields_below,
    freeze,
    has,
    has_quantity,
    not_empty,
    quantity,
    subschema,
    unchanged,
    value,
)
from cdi_async.runtime.objects import Json

_ACCESS_MODES = ["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"]
_SIZE = "resources.requests.storage"
_DURATION = r"[+]?(([0-9]+[.]?[0-9]*|[.][0-9]+)(ns|us|µs|μs|ms|s|m|h))+"
_CHECKSUM = r"(?i)^\s*(md5\s*:\s*{0}{{32}}|sha1\s*:\s*{0}{{40}}|sha256\s*:\s*{0}{{64}}|sha512\s*:\s*{0}{{128}})\s*$"
_STAGES = {"checkpoints": "[]", "finalCheckpoint": "false"}
_DOWNLOADS = ("source.http", "source.s3", "source.gcs", "source.registry")
_HYPERVISORS = ("source.imageio", "source.vddk")
_WHICH_DISK = ("source.imageio.diskId", "source.vddk.uuid", "source.vddk.backingFile")
# A number with any word for a unit passes, so that the one error about `10GB` is a sentence and not a pattern.
_LIKE_A_QUANTITY = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([ A-Za-z]*|[eE][+-]?[0-9]{1,2})$"
_TOO_LONG = "Name cannot be longer than 63 characters"
_CRON_FIELD = "[0-9A-Za-z*?,/+-]+"
_CRON_WORD = f"@(yearly|annually|monthly|weekly|daily|midnight|hourly|every {_DURATION})"
_SCHEDULE = rf"^((CRON_)?TZ=\S* +)?\s*({_CRON_WORD}|({_CRON_FIELD}\s+){{4}}{_CRON_FIELD})\s*$"


def data_volume(schema: Json) -> None:
    spec = subschema(schema, "spec")
    _volume_spec(spec)
    message = "Cannot update DataVolume Spec"
    sizes = {f"{api}.{_SIZE}" for api in ("pvc", "storage")}
    details = [path for source in (*_DOWNLOADS, *_HYPERVISORS) for path, _ in fields_below(spec, source)]
    freeze(
        spec,
        f"{message}: only the size can be raised, and an import's source corrected; recreate it to change this",
        except_for=frozenset({*_STAGES, *sizes, *_DOWNLOADS, *details}),
    )
    _freeze_stages(spec, message)
    for path in (*_DOWNLOADS, *details, *_STAGES):
        same = unchanged(f"spec.{path}", subschema(spec, path))
        rule = f"{value('status.phase', root='oldSelf')} != 'Succeeded' || {same}"
        add_rule(schema, f"spec.{path}", rule, f"{message}: it has succeeded; recreate it to import something else")
    in_one_go = f"size({value('checkpoints', '[]', 'oldSelf')}) == 0"
    for path in _WHICH_DISK:
        rule = f"{in_one_go} || {unchanged(path, subschema(spec, path))}"
        add_rule(spec, path, rule, f"{message}: its checkpoints are of one disk; recreate it for another")
    rule = f"{in_one_go} || size({value('checkpoints', '[]')}) > 0"
    add_rule(spec, "checkpoints", rule, f"{message}: a multi-stage import stays one; set finalCheckpoint to end it")
    for api in ("pvc", "storage"):
        not_less = f"!{quantity(_SIZE)}.isLessThan({quantity(_SIZE, 'oldSelf')})"
        rule = f"!{has(_SIZE, 'oldSelf')} || {has(_SIZE)} && (!{has_quantity(_SIZE)} || {not_less})"
        add_rule(subschema(spec, api), _SIZE, rule, f"{message}: the size can grow, but not shrink")


def volume_import_source(schema: Json) -> None:
    spec = _populator_source(schema)
    add_rule(spec, "source", "has(self.source)", "Missing import source")
    _source(subschema(spec, "source"), "import")
    _content_type(spec)
    staged = f"({has('source.imageio')} || {has('source.vddk')})"
    add_rule(
        spec,
        "targetClaim",
        f"!{staged} || size({value('checkpoints', '[]')}) == 0 || {not_empty('targetClaim')}",
        "Unable to do multi-stage import without specifying a target claim",
    )
    message = "Cannot update VolumeImportSource Spec"
    freeze(spec, f"{message}: recreate it to change this", except_for=frozenset(_STAGES))
    _freeze_stages(spec, message)


def volume_upload_source(schema: Json) -> None:
    freeze(_populator_source(schema), "Cannot update VolumeUploadSource Spec: recreate it to change this")


def _populator_source(schema: Json) -> Json:
    _short_name(schema)
    spec = subschema(schema, "spec")
    rule = f"{value('contentType')} in ['', 'kubevirt', 'archive']"
    add_rule(spec, "contentType", rule, "ContentType not one of: kubevirt, archive")
    return spec


def _short_name(schema: Json) -> None:
    subschema(schema, "metadata")["properties"] = {"name": {"type": "string"}}
    add_rule(schema, "metadata.name", "size(self.metadata.name) <= 63", _TOO_LONG)


def _freeze_stages(spec: Json, message: str) -> None:
    for field, empty in _STAGES.items():
        staged = f"{has('source.imageio')} || {has('source.vddk')}"
        rule = f"{staged} || {value(field, empty)} == {value(field, empty, 'oldSelf')}"
        add_rule(spec, field, rule, f"{message}: only imageio and vddk sources have stages")


def _content_type(spec: Json) -> None:
    for member, message in {
        "blank": "SourceType cannot be blank and the contentType be archive",
        "registry": "ContentType must be kubevirt when Source is Registry",
    }.items():
        add_rule(spec, "contentType", f"!{has(f'source.{member}')} || {value('contentType')} != 'archive'", message)


def data_import_cron(schema: Json) -> None:
    _short_name(schema)
    spec = subschema(schema, "spec")
    add_rule(spec, "managedDataSource", "size(self.managedDataSource) <= 63", _TOO_LONG)
    add_rule(spec, "managedDataSource", not_empty("managedDataSource"), "Illegal ManagedDataSource value: it is empty")
    add_rule(
        spec,
        "schedule",
        f"self.schedule == '' || self.schedule.matches(r'{_SCHEDULE}')",
        "Illegal cron schedule: write five fields like '0 3 * * *', or a form like '@daily' or '@every 6h'",
    )
    add_rule(
        spec, "importsToKeep", f"{value('importsToKeep', '0')} >= 0", "Illegal ImportsToKeep value: it is negative"
    )
    add_rule(
        spec,
        "garbageCollect",
        "!has(self.garbageCollect) || self.garbageCollect in ['Outdated', 'Never']",
        "Illegal GarbageCollect value: use Outdated or Never",
    )

    template = subschema(spec, "template.spec")
    _volume_spec(template)
    pollable = " || ".join(has(f"source.{member}") for member in ("registry", "pvc", "http", "s3"))
    add_rule(template, "source", pollable, "Missing source: only registry, http, s3 and pvc can be polled")
    for field, unset in {
        "sourceRef": "!has(self.sourceRef)",
        "contentType": "!has(self.contentType)",
        "checkpoints": "!has(self.checkpoints) || size(self.checkpoints) == 0",
        "finalCheckpoint": "!has(self.finalCheckpoint) || !self.finalCheckpoint",
    }.items():
        add_rule(template, field, unset, "Unsettable fields: SourceRef, ContentType, Checkpoints, FinalCheckpoint")

    add_rule(
        spec,
        "managedDataSource",
        "self.managedDataSource == oldSelf.managedDataSource",
        "Cannot update DataImportCron Spec: its imports are named after managedDataSource; create another cron",
    )


def storage_profile(schema: Json) -> None:
    for section in ("spec", "status"):
        entry = subschema(schema, f"{section}.claimPropertySets")["items"]
        rule = f"self.accessModes.all(mode, mode in {_ACCESS_MODES})"
        add_rule(entry, "accessModes", rule, f"Illegal AccessMode: use {', '.join(_ACCESS_MODES)}")


def cdi(schema: Json) -> None:
    for name, default in {"ca": "48h", "server": "24h", "client": "24h"}.items():
        lifetime = subschema(schema, f"spec.certConfig.{name}")
        well_formed = {}
        for field in ("duration", "renewBefore"):
            well_formed[field] = f"(!has(self.{field}) || self.{field}.matches(r'^(0|{_DURATION})$'))"
            add_rule(lifetime, field, well_formed[field], f"{field} must be a duration like 90m or 1h30m")
        duration, renew_before = value("duration", repr(default)), value("renewBefore", "'0s'")
        add_rule(
            lifetime,
            "renewBefore",
            f"!({' && '.join(well_formed.values())}) || duration({renew_before}) < duration({duration})",
            f"renewBefore must be less than duration, which is {default} by default and must be above zero",
        )


def _volume_spec(spec: Json) -> None:
    add_rule(spec, "storage", "has(self.pvc) || has(self.storage)", "Missing Data volume PVC: set storage or pvc")
    add_rule(
        spec,
        "pvc",
        "!(has(self.pvc) && has(self.storage))",
        "Duplicate storage definition, both target storage and target pvc defined",
    )
    clone = f"has(self.sourceRef) || {has('source.pvc')} || {has('source.snapshot')}"
    add_rule(spec, f"pvc.{_SIZE}", f"!has(self.pvc) || {has(f'pvc.{_SIZE}')}", "PVC size is missing")
    add_rule(
        spec,
        f"storage.{_SIZE}",
        f"!has(self.storage) || {has(f'storage.{_SIZE}')} || {clone}",
        "Storage size is missing",
    )

    pvc = subschema(spec, "pvc")
    modes = f"size({value('accessModes', '[]')})"
    add_rule(pvc, "accessModes", f"{modes} >= 1", "Required value: at least 1 access mode is required")
    add_rule(pvc, "accessModes", f"{modes} <= 1", "PVC multiple accessModes: give one, or use storage in place of pvc")
    _claim(pvc, "PVC")
    _claim(subschema(spec, "storage"), "Storage")

    external = " || ".join(has(f"{api}.{ref}") for api in ("pvc", "storage") for ref in ("dataSource", "dataSourceRef"))
    add_rule(
        spec,
        "source",
        f"{external} || has(self.source) != has(self.sourceRef)",
        "Data volume should have either Source or SourceRef, or be externally populated",
    )
    add_rule(
        spec,
        "source",
        f"!({external}) || !has(self.source) && !has(self.sourceRef)",
        "External population is incompatible with Source and SourceRef",
    )
    _content_type(spec)

    reference = subschema(spec, "sourceRef")
    add_rule(reference, "kind", not_empty("kind"), "Missing sourceRef kind: use DataSource")
    add_rule(reference, "kind", "self.kind in ['', 'DataSource']", "Unsupported sourceRef kind: use DataSource")
    add_rule(reference, "name", not_empty("name"), "Missing sourceRef name")
    _source(subschema(spec, "source"))


def _claim(claim: Json, title: str) -> None:
    requests = subschema(claim, "resources.requests")
    requests["maxProperties"] = 4  # For the cost budget. A claim knows only `storage`.
    amount = requests["additionalProperties"]
    amount["pattern"] = _LIKE_A_QUANTITY
    rule = "type(self) in [int] || isQuantity(self)"
    add_rule(amount, "", rule, f"{title} size has a unit that Kubernetes does not know: write it like 10Gi or 10G")
    unset, size = f"!{has_quantity(_SIZE)}", quantity(_SIZE)
    positive = f"{size}.isGreaterThan(quantity('0'))"
    add_rule(claim, _SIZE, f"{unset} || {positive}", f"{title} size can't be equal or less than zero")
    add_rule(
        claim,
        _SIZE,
        f"{unset} || !{positive} || !{size}.isLessThan(quantity('1Mi'))",
        f"{title} size should be at least 1MiB: give a unit, as in 10Gi",
    )
    add_rule(
        claim,
        "accessModes",
        f"!has(self.accessModes) || self.accessModes.all(mode, mode in {_ACCESS_MODES})",
        "Unsupported value: supported values: " + ", ".join(f'"{mode}"' for mode in sorted(_ACCESS_MODES)),
    )
    add_rule(
        claim,
        "storageClassName",
        f"size({value('storageClassName')}) <= 253",
        "Name cannot be longer than 253 characters",
    )

    agree = " && ".join(
        f"{value(f'dataSource.{field}')} == {value(f'dataSourceRef.{field}')}" for field in ("apiGroup", "kind", "name")
    )
    rule = f"!has(self.dataSource) || !has(self.dataSourceRef) || {agree}"
    add_rule(claim, "dataSourceRef", rule, "DataSourceRef and DataSource must match")
    for field, name in {"dataSource": "DataSource", "dataSourceRef": "DataSourceRef"}.items():
        origin = subschema(claim, field)
        add_rule(origin, "name", not_empty("name"), f"Required value: {name} name")
        add_rule(origin, "kind", not_empty("kind"), f"Required value: {name} kind")
        add_rule(
            origin,
            "apiGroup",
            f"self.kind == 'PersistentVolumeClaim' || {not_empty('apiGroup')}",
            f"Required value: {name} apiGroup when kind is not 'PersistentVolumeClaim'",
        )
    add_rule(
        subschema(claim, "dataSourceRef"),
        "namespace",
        f"{value('namespace')} == ''",
        "Invalid value: DataSourceRef namespace not supported",
    )


def _source(source: Json, noun: str = "Data volume") -> None:
    members = list(source["properties"])
    count = " + ".join(f"(has(self.{member}) ? 1 : 0)" for member in members)
    add_rule(source, "", f"{count} >= 1", f"Missing {noun} source: set one of {', '.join(members)}")
    add_rule(source, "", f"{count} <= 1", f"Multiple {noun} sources: set only one")

    for member in ("http", "s3", "gcs", "imageio", "vddk"):
        download, unset = subschema(source, member), f"!({not_empty('url')})"
        add_rule(download, "url", not_empty("url"), "source URL is empty")
        add_rule(
            download,
            "url",
            f"{unset} || isURL(self.url)",
            "spec.source Invalid source URL: write it like https://host/path",
        )
        add_rule(
            download,
            "url",
            f"{unset} || !isURL(self.url) || url(self.url).getScheme() in ['http', 'https', 'gs']",
            "Invalid source URL scheme: use http, https or gs",
        )
    add_rule(
        subschema(source, "http"),
        "checksum",
        f"!({not_empty('checksum')}) || self.checksum.matches(r'{_CHECKSUM.format('[0-9a-f]')}')",
        "Invalid checksum format: write md5:, sha1:, sha256: or sha512: and then 32, 40, 64 or 128 hex digits",
    )

    registry = subschema(source, "registry")
    add_rule(
        registry,
        "url",
        f"({not_empty('url')}) != ({not_empty('imageStream')})",
        "Source registry should have either URL or ImageStream",
    )
    add_rule(
        registry,
        "url",
        f"!({not_empty('url')}) || self.url.matches('(?i)^(docker|oci-archive):')",
        "Illegal registry source URL scheme: write it like docker://registry/repository:tag",
    )
    add_rule(
        registry, "pullMethod", f"{value('pullMethod')} in ['', 'pod', 'node']", "ImportMethod must be pod or node"
    )
    add_rule(
        registry,
        "pullMethod",
        f"!({not_empty('imageStream')}) || {value('pullMethod')} == 'node'",
        "Source registry ImageStream is supported only with node pull import method",
    )

    for member, title, needed in (
        ("pvc", "PVC", ("namespace", "name")),
        ("snapshot", "snapshot", ("namespace", "name")),
        ("imageio", "Imageio", ("secretRef", "diskId")),
        ("vddk", "VDDK", ("secretRef", "uuid", "backingFile", "thumbprint")),
    ):
        for field in needed if member in members else ():
            add_rule(
                subschema(source, member), field, not_empty(field), f"source {title} is not valid: {field} is empty"
            )
    add_rule(
        subschema(source, "imageio"),
        "certConfigMap",
        f"{not_empty('certConfigMap')} || {value('insecureSkipVerify', 'false')}",
        "source Imageio requires CertConfigMap or InsecureSkipVerify",
    )
