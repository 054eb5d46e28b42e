"""Time `read_index` on 100,000 images in each kind of source: `python benchmarks/listing.py`."""

import io
import os
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

from dap_training.data.index import read_index

IMAGE_COUNT = 100_000
LABEL_COUNT = 100
IMAGE_BYTES = 2_000  # of random content: listing decodes no image


def write_sources(root: Path) -> dict[str, Path]:
    """Write the same files as a directory, a zip and a tar.gz, and list them in two CSV files."""
    paths = [Path(f"label{number % LABEL_COUNT}/img{number}.jpg") for number in range(IMAGE_COUNT)]
    with (
        zipfile.ZipFile(root / "set.zip", "w") as zip_archive,
        tarfile.open(root / "set.tar.gz", "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as tar_archive,
    ):
        for path in paths:
            content, member = os.urandom(IMAGE_BYTES), tarfile.TarInfo(path.as_posix())
            member.size = len(content)
            (root / "set" / path.parent).mkdir(parents=True, exist_ok=True)
            (root / "set" / path).write_bytes(content)
            zip_archive.writestr(member.name, content)
            tar_archive.addfile(member, io.BytesIO(content))
    (root / "paths.csv").write_text("path,label\n" + "".join(f"set/{path},{path.parent}\n" for path in paths))
    (root / "ids.csv").write_text("id,label\n" + "".join(f"{path.stem},{path.parent}\n" for path in paths))
    return {name: root / name for name in ("set", "set.zip", "set.tar.gz", "paths.csv", "ids.csv")}


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for name, source in write_sources(Path(directory)).items():
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            image_count = len(read_index(source).examples)
            seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
            print(f"{name}: {image_count:,} images in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU time)")


if __name__ == "__main__":
    main()
