import io
import tarfile


def write_shards(folder, sizes):
    """Write part-0.tar, part-1.tar, … whose samples are numbered through; return the number of samples."""
    folder.mkdir(parents=True, exist_ok=True)
    number = 0
    for shard, size in enumerate(sizes):
        with tarfile.open(folder / f"part-{shard}.tar", "w") as archive:
            for _ in range(size):
                for extension, content in (("cls", str(number)), ("txt", f"sample {number}")):
                    member = tarfile.TarInfo(f"{number:06}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content.encode()))
                number += 1
    return number
