"""Records the installed release of a host as tested, with the digest of each name in the host's `relied_on.txt`.

Prints the names that are new or have changed. Run it with the Python that has the host.
"""

import argparse
import importlib.metadata

from kvsieve.integrations._digests import digests
from kvsieve.integrations._versions import read_record, record_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", choices=["sglang", "transformers", "vllm"])
    host = parser.parse_args().host
    record = read_record(host)
    found = digests(host, record.digests)
    if missing := [name for name, digest in found.items() if digest is None]:
        raise SystemExit("\n  ".join([f"Nothing is recorded, since this Python has no {host} that defines:", *missing]))

    release = importlib.metadata.version(host).partition("+")[0]
    values = found | {"tested": " ".join([*(other for other in record.tested if other != release), release])}
    lines = []
    for line in record_path(host).read_text(encoding="utf-8").splitlines():
        name = next(iter(line.split()), "")
        lines.append(f"{name} {values[name]}\n" if name in values else f"{line}\n")
    record_path(host).write_text("".join(lines), encoding="utf-8")
    for name, digest in found.items():
        if digest != record.digests[name]:
            print(name)


if __name__ == "__main__":
    main()
