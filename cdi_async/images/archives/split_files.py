"""Joins the files that an OVF package has split by `ovf:chunkSize`, into NAME.000000000, NAME.000000001 and so on."""

from collections.abc import Iterator
from itertools import chain, count

from cdi_async.images.archives.member import Member, normalized, quoted
from cdi_async.images.archives.package import Package
from cdi_async.images.chunks import Chunk, Reader
from cdi_async.images.errors import InvalidImageError

_FIRST = ".000000000"


def _parts(name: str, size: int, members: Iterator[Member], package: Package) -> Iterator[Chunk]:
    for number in count():
        part, member = f"{name}.{number:09}", next(members, None)
        if not member or not member.content or member.hole_bytes or normalized(member.name) != part:
            raise InvalidImageError(
                f"The OVF package lacks {quoted(part)}, or has it out of order or sparse. "
                "Get a complete copy, or unpack it and join the parts with cat."
            )
        package.note(part, member.content)
        for chunk in package.hashed(part, member.content, is_taken=True):
            if (size := size - len(chunk)) < 0:
                raise InvalidImageError(
                    f"The parts of {quoted(name)} are larger than the OVF descriptor says. Get a good copy."
                )
            yield chunk
        if not size:
            return


def joined(members: Iterator[Member], package: Package) -> Iterator[Member]:
    """The members, with one in place of the parts of each split file. `package` must see each before the next."""
    for member in members:
        first = normalized(member.name)
        name = first.removesuffix(_FIRST)
        if name == first or not (size := package.split_sizes.get(name)):
            yield member
            continue
        content = Reader(_parts(name, size, chain([member], members), package), size)
        yield Member(name=name, content=content, is_packed=member.is_packed, compressions=member.compressions)
        content.drain()
