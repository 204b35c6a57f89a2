"""The memory limit, from physical memory and cgroups."""

import psutil
import pytest

from loopdt import InputError
from loopdt.specs import memory


@pytest.fixture
def mount_cgroups(tmp_path, monkeypatch):
    def mount(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)

    return mount


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 10**8}),
        ("0::/job/step", {"job/memory.max": 10**8, "job/step/memory.max": "max"}),
        ("0::/job/step", {"job/memory.max": 10**9, "job/step/memory.max": 10**8}),
        ("5:cpu:/a\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 10**8}),
    ],
)
def test_limit_is_the_smallest_cgroup_limit(mount_cgroups, membership, files):
    mount_cgroups(membership, files)
    assert memory.get_memory_limit() == 10**8
    memory.check_memory(10**8, "width=1", "Reduce width.")
    with pytest.raises(InputError, match=r"width=2 needs about 0\.2 GB .* 0\.1 GB\. Reduce width"):
        memory.check_memory(2 * 10**8, "width=2", "Reduce width.")


def test_limit_is_physical_memory_without_a_cgroup_limit(mount_cgroups):
    mount_cgroups("0::/", {"memory.max": "max"})
    assert memory.get_memory_limit() == psutil.virtual_memory().total
