"""The host memory that this process may use."""

import math
import os
import re
from pathlib import Path


def get_host_memory_limit(root_directory: Path = Path("/")) -> float:
    """Return the bytes of RAM that the machine and the process's cgroups allow, plus swap.

    Systems other than Linux extend their swap on demand, and have no limit.
    """
    try:
        memory_info = (root_directory / "proc/meminfo").read_text()
        cgroup_entries = (root_directory / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", memory_info)}
    limits = [sizes["MemTotal"]]
    for _, controllers, cgroup in (entry.split(":", 2) for entry in cgroup_entries):
        # cgroup v2 lists no controllers. In both versions, the limits of all ancestors apply.
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup_path = Path(cgroup.lstrip("/"))
        for directory in (cgroup_path, *cgroup_path.parents):
            path = root_directory / "sys/fs/cgroup" / controllers / directory / file_name
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits) + sizes.get("SwapTotal", 0)
