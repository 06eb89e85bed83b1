import gzip
import os
import tarfile

import pytest

from cdi_async.images import DirectoryTarget, InvalidImageError, TargetExistsError, TooLargeError, import_image
from tests.support.disks import MIB, allocated, disk, entry, stream, tar, tool


async def unpack(archive, directory, *arguments, **options):
    return await import_image(stream(archive), DirectoryTarget(directory, *arguments, **options))


def names(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


async def test_files_keep_their_modes_times_and_links(out):
    data, long_name = disk(MIB), "é" * 100
    archive = tar(
        entry(".", tarfile.DIRTYPE, mode=0),
        entry("locked", tarfile.DIRTYPE, mode=0o555),
        (entry("./locked/run", mode=0o4755, mtime=1000, uid=4321), data),
        (f"deep/er/{long_name}", b""),
        entry("soft", tarfile.SYMTYPE, linkname="deep"),
        ("soft/through", b"inside"),
        entry("hard", tarfile.LNKTYPE, linkname="locked/run"),
    )
    mode = out.stat().st_mode
    result = await unpack(gzip.compress(archive, 1), out)
    assert (result.format, result.size) == ("tar", MIB + 6)
    assert sorted(os.listdir(out)) == ["deep", "hard", "locked", "soft"]
    status = (out / "hard").stat()
    assert (status.st_mode & 0o7777, status.st_mtime, status.st_uid, status.st_nlink) == (0o755, 1000, os.getuid(), 2)
    assert ((out / "locked/run").read_bytes(), (out / "deep/through").read_bytes()) == (data, b"inside")
    assert (out / "deep/er" / long_name).is_file()
    assert ((out / "locked").stat().st_mode & 0o777, out.stat().st_mode) == (0o555, mode)
    await unpack(tar(("next", b"")), out, "discard")
    assert names(out) == ["next"]


@pytest.mark.parametrize("form", ["gnu", "pax"])
async def test_sparse_files_stay_sparse(tmp_path, out, form):
    with (tmp_path / "sparse").open("wb") as file:
        for offset in (MIB, 5 * MIB):
            file.seek(offset)
            file.write(b"data")
        file.truncate(9 * MIB)
    await unpack(tool("tar", "-cS", f"--format={form}", "-C", tmp_path, "sparse"), out)
    assert (out / "sparse").read_bytes() == (tmp_path / "sparse").read_bytes()
    assert allocated(out / "sparse") < MIB


async def test_a_sparse_file_with_a_size_record_is_read_as_gnu_tar_does(tmp_path, out):
    data = disk(MIB)
    stored = (b"2\n%d\n%d\n%d\n0\n" % (MIB // 2, MIB, 2 * MIB)).ljust(512, b"\0") + data
    sparse = {"major": "1", "minor": "0", "name": "disk.raw", "realsize": str(2 * MIB)}
    fields = {f"GNU.sparse.{key}": value for key, value in sparse.items()} | {"size": str(len(stored))}
    archive = tar((entry("GNUSparseFile.1/disk.raw", pax_headers=fields), stored), ("next", bytes(512)))
    tool("tar", "-xC", tmp_path, stdin=archive)
    await unpack(archive, out)
    assert names(out) == ["disk.raw", "next"]
    for name in names(out):
        assert (out / name).read_bytes() == (tmp_path / name).read_bytes()


REFUSED = {
    "data after its end marker": tar(("a", b"1")) + tar(("b", b"2")),
    "a name of over 4096 characters": tar(("a/" * 200_000 + "a", b"")),
    "which starts 'b/b/": tar(entry("a", tarfile.LNKTYPE, linkname="b/" * 200_000)),
    "a header is out of range": tar(entry("a", pax_headers={"comment": "1" * 10_000})),
    "its format is zip": b"PK\3\4",
    "in place of an archive: 'Not Found'": b"Not Found",
}


@pytest.mark.parametrize(("cause", "content"), REFUSED.items(), ids=REFUSED)
async def test_a_refusal_names_its_cause(out, cause, content):
    with pytest.raises(InvalidImageError, match=cause):
        await unpack(content, out)
    assert names(out) == []


async def test_a_leading_slash_is_dropped(tmp_path, out):
    (original := tmp_path / "original").write_bytes(b"packed")
    (tmp_path / "link").hardlink_to(original)
    archive = tool("tar", "-cP", original, tmp_path / "link")
    original.write_bytes(b"changed since")
    await unpack(archive, out)
    inside = out / tmp_path.relative_to("/")
    assert [(inside / name).read_bytes() for name in ("original", "link")] == [b"packed"] * 2
    assert original.read_bytes() == b"changed since"


ESCAPES = {
    "dots": lambda victim: [("a/../../../victim", b"x")],
    "through a link": lambda victim: [entry("l", tarfile.SYMTYPE, linkname=str(victim.parent)), ("l/victim", b"x")],
    "through a relative link": lambda victim: [entry("l", tarfile.SYMTYPE, linkname="../.."), ("l/victim", b"x")],
    "past a loop of links": lambda victim: [
        entry("loop", tarfile.SYMTYPE, linkname="loop"),
        entry("far", tarfile.SYMTYPE, linkname=str(victim.parent)),
        entry("l", tarfile.SYMTYPE, linkname="loop/../far"),
        ("l/victim", b"x"),
    ],
    "through a link that has changed": lambda victim: [
        entry("l", tarfile.SYMTYPE, linkname="."),
        ("l/first", b"x"),
        entry("l", tarfile.SYMTYPE, linkname=str(victim.parent)),
        ("l/victim", b"x"),
    ],
    "a hard link": lambda victim: [entry("l", tarfile.LNKTYPE, linkname=str(victim)), ("l", b"x")],
    "a device": lambda victim: [entry("null", tarfile.CHRTYPE)],
    "a file as a directory": lambda victim: [("a", b""), ("a/b", b"")],
}


@pytest.mark.parametrize("members", ESCAPES.values(), ids=ESCAPES)
async def test_entries_that_leave_the_target_are_refused(tmp_path, out, members):
    (victim := tmp_path / "victim").write_bytes(b"mine")
    with pytest.raises(InvalidImageError):
        await unpack(tar(("good", b"x"), *members(victim)), out)
    assert (victim.read_bytes(), names(out)) == (b"mine", [])


async def test_an_entry_replaces_a_link_and_does_not_follow_it(tmp_path, out):
    (victim := tmp_path / "victim").write_bytes(b"mine")
    await unpack(tar(entry("l", tarfile.SYMTYPE, linkname=str(victim)), ("l", b"new")), out)
    assert (victim.read_bytes(), (out / "l").read_bytes()) == (b"mine", b"new")


async def test_a_cut_or_damaged_archive_is_refused(tmp_path):
    archive = tar(("a", b"x" * 1000), ("b", b"y" * 1000))
    huge_header = tar((entry("a", pax_headers={"comment": "x" * 5 * MIB}), b""))
    broken = [archive[:end] for end in (100, 512, 1000, 1520, 1536, 1600, 3072)]
    for content in (*broken, archive[:1536] + b"?" + archive[1537:], disk(5000), huge_header):
        with pytest.raises(InvalidImageError):
            await unpack(content, tmp_path / "new")
        assert not (tmp_path / "new").exists()


async def test_an_archive_must_fit(out):
    with pytest.raises(TooLargeError):
        await unpack(tar(("a", bytes(600)), ("b", bytes(600))), out, max_size=1000)


@pytest.mark.parametrize(("existing", "left"), [("replace", ["a", "old"]), ("discard", ["a"])])
async def test_old_content_goes_as_asked_and_lost_and_found_stays(out, existing, left):
    (out / "lost+found").mkdir(mode=0)
    await unpack(tar(("a/old", b"1"), ("old", b"1"), ("lost+found/theirs", b"1")), out)
    (out / ".cdi-async-partial/killed").mkdir(parents=True)
    with pytest.raises(TargetExistsError):
        await unpack(tar(("a", b"2")), out)
    await unpack(tar(("a", b"2")), out, existing)
    assert (out / "lost+found").stat().st_mode & 0o777 == 0
    (out / "lost+found").rmdir()
    assert (names(out), (out / "a").read_bytes()) == (left, b"2")
